//! Imports point one way, and little state is global.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::rig::*;

/// A module may import only those after it.
const ORDER: &str = "simulation cli supervisor admin server report generation config lua route pool meter \
    store protocol buffer typed units logging net gate turns clock sys";

/// Each `static` is shared by all the proxies in a process, so each needs a reason.
const STATICS: [&str; 7] = [
    // The budget is for the process's memory, and a buffer is freed where no proxy is at hand.
    "buffer/budget.rs LIMIT",
    "buffer/budget.rs USED",
    "buffer/mod.rs KEPT",
    "buffer/mod.rs PEAKS",
    "buffer/mod.rs FREE",
    // There is one log, so one limit for each kind of line.
    "logging.rs ALLOWANCE",
    // It says which stack the thread is on, and is unset whenever another task runs.
    "sys/slices.rs RUNNING",
];

/// The Rust files in a folder and below it, but for tests.
fn sources(folder: &str) -> Vec<PathBuf> {
    let is_test = |path: &Path| {
        let path = path.strip_prefix(repository("src")).unwrap().with_extension("");
        path.iter().any(|part| part == "tests" || part == "simulation")
    };
    files(folder, "rs").into_iter().filter(|path| !is_test(path)).collect()
}

/// The first name of each path that follows `start`.
fn imports<'a>(source: &'a str, start: &str) -> Vec<&'a str> {
    let mut names = Vec::new();
    for rest in source.split(start).skip(1) {
        let (mut depth, mut is_first) = (0, true);
        for token in rest.split_inclusive(|it: char| !it.is_alphanumeric() && it != '_') {
            let name = token.trim_end_matches(|it: char| !it.is_alphanumeric());
            if !name.is_empty() && std::mem::take(&mut is_first) {
                names.push(name);
            }
            depth += i32::from(token.ends_with('{')) - i32::from(token.ends_with('}'));
            is_first |= depth == 1 && token.ends_with(',');
            if depth <= 0 {
                break;
            }
        }
    }
    names
}

/// The modules that are in a circle of imports, or lead to one.
fn tangled(mut imports: BTreeMap<String, Vec<String>>) -> Vec<String> {
    while let Some(free) = (imports.iter())
        .find(|(name, used)| used.iter().all(|it| it == *name || !imports.contains_key(it)))
        .map(|(name, _)| name.clone())
    {
        imports.remove(&free);
    }
    imports.into_keys().collect()
}

#[test]
fn a_module_imports_only_those_below_it() {
    let sample = "use crate::{a::{B, C}, d_e};\ncrate::f::g(h, i)";
    assert_eq!(imports(sample, "crate::"), ["a", "d_e", "f"]);
    let rank = |module: &str| {
        let rank = ORDER.split(' ').position(|it| it == module);
        rank.unwrap_or_else(|| panic!("give `{module}` a place in the order"))
    };
    for path in sources("src") {
        let below_src = path.strip_prefix(repository("src")).unwrap().with_extension("");
        let module = below_src.iter().next().unwrap().to_str().unwrap();
        if module != "lib" && module != "main" {
            for import in imports(&read(&path), "crate::") {
                assert!(rank(module) <= rank(import), "{} imports `{import}`", path.display());
                assert!((module, import) != ("server", "store"), "{} skips `pool`", path.display());
            }
        }
    }
}

#[test]
fn siblings_import_each_other_without_a_circle() {
    let sample =
        [("a", "b"), ("b", "a"), ("c", "d")].map(|(it, used)| (it.into(), vec![used.into()]));
    assert_eq!(tangled(sample.into()), ["a", "b"]);
    let mut folders = BTreeMap::<String, BTreeMap<String, Vec<String>>>::new();
    for path in [sources("src/server"), sources("src/lua")].concat() {
        let module = path.strip_prefix(repository("src")).unwrap().with_extension("");
        let module = module.to_str().unwrap().trim_end_matches("/mod");
        let (parts, source) = (Vec::from_iter(module.split('/')), read(&path));
        // A file's imports count for each folder that it is in, too.
        for depth in 1..parts.len() {
            let folder = parts[..depth].join("::");
            let starts = ["super::".repeat(parts.len() - depth), format!("crate::{folder}::")];
            let used = starts.iter().flat_map(|start| imports(&source, start)).map(String::from);
            folders.entry(folder).or_default().entry(parts[depth].into()).or_default().extend(used);
        }
    }
    assert!(folders["server"]["client"].contains(&"pipeline".into()));
    for (folder, imports) in folders {
        assert_eq!(tangled(imports), [""; 0], "in {folder}");
    }
}

#[test]
fn every_static_is_on_the_list() {
    let mut found = Vec::new();
    for path in sources("src") {
        let (file, source) = (path.strip_prefix(repository("src")).unwrap(), read(&path));
        let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
        // That of a `thread_local!` too. A lifetime is `'static`, which is another word.
        let words = Vec::from_iter(code.flat_map(|line| line.split([' ', '(', '{', ':'])));
        let names = words.windows(2).filter(|pair| pair[0] == "static").map(|pair| pair[1]);
        found.extend(names.map(|name| format!("{} {name}", file.display())));
    }
    found.sort_by_key(|it| STATICS.iter().position(|known| known == it));
    assert_eq!(found, STATICS);
}
