//! Runs each recipe of `docs/recipes.md`: its route in a proxy, and its Python against that.

use std::process::Command;

use crate::support::{Memcached, Proxy};

const PAGE: &str = include_str!("../../docs/recipes.md");

fn blocks<'a>(text: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = text.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn every_recipe_runs() {
    let sections = Vec::from_iter(PAGE.split("\n## "));
    let (setup, recipes) = sections.split_first().unwrap();
    assert_eq!(recipes.len(), 6);
    for recipe in recipes {
        let servers = ["cache-a:11211", "cache-b:11211"].map(|name| (name, Memcached::start()));
        let mut toml = blocks(setup, "toml").concat();
        servers.iter().for_each(|(name, server)| toml = toml.replace(name, &server.address()));
        let lua = blocks(recipe, "lua").concat();
        let proxy = Proxy::with_files(&[("shuntly.toml", &toml), ("routes.lua", &lua)]);
        let script = [blocks(setup, "python"), blocks(recipe, "python")].concat().join("\n");
        assert!(script.contains("\nassert "), "the recipe shows nothing: {recipe}");
        let script = script.replace("127.0.0.1:11211", &format!("127.0.0.1:{}", proxy.port));
        let run = Command::new("python3").args(["-c", &script]).output().expect("python3");
        assert!(run.status.success(), "{recipe}\n{}", String::from_utf8_lossy(&run.stderr));
    }
}
