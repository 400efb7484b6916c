//! Ends a plain `cargo test` with the suites that it left out, of which cargo says nothing.

use std::path::Path;

fn main() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manifest: toml::Table = include_str!("../Cargo.toml").parse().unwrap();
    let suites = manifest["test"].as_array().unwrap().iter();
    let left_out = suites.filter(|it| it.get("test") == Some(&false.into()));
    let left_out = Vec::from_iter(left_out.map(|it| it["name"].as_str().unwrap()));

    // A new suite would run by default, and fail only on machines that lack its programs.
    for path in root.join("tests").read_dir().unwrap().map(|it| it.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let is_suite = path.join("main.rs").exists() || path.extension() == Some("rs".as_ref());
        let is_known = left_out.contains(&name) || ["skipped", "standalone"].contains(&name);
        assert!(!is_suite || is_known, "add the suite `{name}` to the list in Cargo.toml");
    }

    if std::env::var_os("EVERY_SUITE").is_none() {
        println!();
        for name in &left_out {
            println!("suite {name} ... SKIPPED, needs other programs: scripts/test --test {name}");
        }
        let count = left_out.len();
        println!(
            "\n{count} suites were not run. scripts/test installs their programs and runs all.\n"
        );
    }
}
