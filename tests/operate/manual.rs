//! The manual is true of the binary: its examples load, and it names every setting.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::rig::*;

const REMOTE_POOLS: [&str; 7] = ["main", "east", "west", "gutter", "old", "new", "copy"];

fn pages() -> Vec<PathBuf> {
    [files("docs", "md"), vec![repository("README.md")]].concat()
}

/// The text of each fenced block in this language, with the number of its first line.
fn blocks(page: &str, language: &str) -> Vec<(usize, String)> {
    let (mut lines, mut blocks) = ((1..).zip(page.lines()), Vec::new());
    while let Some((number, _)) =
        lines.find(|(_, line)| line.trim().strip_prefix("```") == Some(language))
    {
        let body = lines.by_ref().map(|(_, line)| line).take_while(|line| line.trim() != "```");
        blocks.push((number, body.map(|line| format!("{line}\n")).collect()));
    }
    blocks
}

/// The config that the manual's scripts are written for.
fn config_for_scripts() -> String {
    let remote = (1..)
        .zip(REMOTE_POOLS)
        .map(|(n, name)| format!("{name}.servers = [\"a{n}:1\", \"b{n}:1\"]\n"));
    let listen = "listen = [{ name = \"app\", address = \"unix:a\" }, { name = \"batch\", address = \"unix:b\" }]";
    format!(
        "routes = \"routes.lua\"\n{listen}\n[pools]\nnear.embedded = {{}}\n{}",
        String::from_iter(remote)
    )
}

/// Points each setting that names a file at one of that kind.
fn supply_files(table: &mut toml::Table, keys: &Path) {
    for (name, value) in table {
        let file = match &**name {
            "cert" | "ca" | "client_ca" => "cert.pem",
            "key" => "key.pem",
            "users" | "password_file" => "users",
            _ => "",
        };
        match value {
            toml::Value::String(path) if !file.is_empty() => {
                *path = keys.join(file).display().to_string()
            }
            toml::Value::String(path) if name == "routes" => *path = "routes.lua".into(),
            toml::Value::Table(inner) => supply_files(inner, keys),
            toml::Value::Array(items) => {
                items
                    .iter_mut()
                    .filter_map(|it| it.as_table_mut())
                    .for_each(|it| supply_files(it, keys));
            }
            _ => {}
        }
    }
}

fn check(toml: &str, lua: &str) -> Result<(), String> {
    let folder = folder(&[("shuntly.toml", toml), ("routes.lua", lua)]);
    let mut command = shuntly(&folder, &["check", "shuntly.toml"]);
    let variables = toml.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    command.envs(variables.filter(|name| !name.contains(":-")).map(|name| (name, "example")));
    match finish(&mut command) {
        (0, _) => Ok(()),
        (_, output) => Err(output),
    }
}

#[test]
fn every_toml_and_lua_block_loads() {
    let keys = folder(&[("users", "app:secret\n")]);
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key.pem -out cert.pem";
    succeed(Command::new("openssl").args(request.split(' ')).current_dir(&keys));
    let mut results = Vec::new();
    for path in pages() {
        let page = read(&path);
        let configs = blocks(&page, "toml").into_iter().map(|(line, toml)| {
            let checked = toml.parse().map_err(|error| format!("{error}")).and_then(
                |mut table: toml::Table| {
                    supply_files(&mut table, keys.path());
                    check(&table.to_string(), "return route.miss()")
                },
            );
            (line, checked)
        });
        let scripts = blocks(&page, "lua")
            .into_iter()
            .map(|(line, lua)| (line, check(&config_for_scripts(), &lua)));
        let place = |(line, result): (_, Result<_, _>)| {
            result.map_err(|it| format!("{}:{line}: {it}", path.display()))
        };
        results.extend(configs.chain(scripts).map(place));
    }
    println!("{} blocks", results.len());
    assert!(results.len() > 5);
    let failures = String::from_iter(results.into_iter().filter_map(Result::err));
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn every_key_flag_and_variable_is_in_the_reference() {
    let mut names = Vec::new();
    // Each table lists the keys that it takes when it meets one that is like none of them.
    let tables =
        ["limits", "log", "shutdown", "[listen]", "pools.a", "pools.a.embedded", "pools.a.tls"];
    let inline = ["", "listen = [{ tls.", "pools.a.servers = [{ "].map(String::from);
    for start in tables.map(|table| format!("[{table}]\n")).into_iter().chain(inline) {
        let end = if start.contains('{') { " }]" } else { "" };
        let error = check(&format!("{start}qqq = 1{end}"), "").unwrap_err();
        let known = error.split_once("expected one of: ").unwrap_or_else(|| panic!("{error}")).1;
        names.extend(known.trim().split(", ").map(String::from));
    }
    for command in ["", "check", "explain", "diff", "test", "import"] {
        let help = succeed(shuntly("/", &["help"]).args(command.split_terminator(' ')));
        let words = help.split(|it: char| !(it.is_alphanumeric() || "-_".contains(it)));
        names.extend(
            words.filter(|it| it.starts_with("--") || it.starts_with("SHUNTLY_")).map(String::from),
        );
        names.push(format!("shuntly {command}").trim().into());
    }
    assert!(names.len() > 90, "{names:?}");
    let page = read(repository("docs/configuration.md"));
    let code = Vec::from_iter(page.lines().flat_map(|line| line.split('`').skip(1).step_by(2)));
    let is_named = |name: &String| {
        code.iter().any(|it| {
            it.trim_matches(['[', ']']) == name || format!(" {it} ").contains(&format!(" {name} "))
        })
    };
    names.retain(|name| !is_named(name));
    assert!(names.is_empty(), "docs/configuration.md lacks {names:?}");
}
