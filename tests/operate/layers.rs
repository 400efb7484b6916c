//! Imports between the top-level modules point one way.

use crate::rig::*;

/// A module may import only those after it.
const ORDER: &str = "simulation cli supervisor admin server report generation config lua route pool meter \
    store protocol buffer units logging net gate clock sys";

/// The first name of each path that starts at the crate's root.
fn imports(source: &str) -> Vec<&str> {
    let paths = source.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split(['}', ';']).next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| path.trim().split(|it: char| !it.is_alphanumeric()).next()).collect()
}

#[test]
fn a_module_imports_only_those_below_it() {
    assert_eq!(imports("use crate::{a, b::C};\ncrate::d::e()"), ["a", "b", "d"]);
    let rank = |module: &str| {
        let rank = ORDER.split(' ').position(|it| it == module);
        rank.unwrap_or_else(|| panic!("give `{module}` a place in the order"))
    };
    for path in files("src", "rs") {
        let below_src = path.strip_prefix(repository("src")).unwrap().with_extension("");
        let module = below_src.iter().next().unwrap().to_str().unwrap();
        if module != "lib" && module != "main" {
            for import in imports(&read(&path)) {
                assert!(rank(module) <= rank(import), "{} imports `{import}`", path.display());
                assert!((module, import) != ("server", "store"), "{} skips `pool`", path.display());
            }
        }
    }
}
