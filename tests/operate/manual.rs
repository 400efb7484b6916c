//! The manual is true of the binary: its examples run, its links lead somewhere, and each name
//! has one place.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::rig::*;
use crate::support::{Proxy, SHUNTLY};

const REMOTE_POOLS: [&str; 7] = ["main", "east", "west", "gutter", "old", "new", "copy"];

fn pages() -> Vec<PathBuf> {
    let at_the_root = ["README.md", "CONTRIBUTING.md", "SECURITY.md"].map(repository);
    [files("docs", "md"), at_the_root.into()].concat()
}

/// Whether a fresh clone has this file or folder. A checkout also holds what builds left behind.
fn is_tracked(path: &Path) -> bool {
    let mut git = Command::new("git");
    git.args(["--literal-pathspecs", "ls-files", "--"]).arg(path);
    !succeed(git.current_dir(repository(""))).is_empty()
}

/// The text of each fenced block in this language, with the number of its first line.
pub fn blocks(page: &str, language: &str) -> Vec<(usize, String)> {
    let (mut lines, mut blocks) = ((1..).zip(page.lines()), Vec::new());
    while let Some((number, _)) =
        lines.find(|(_, line)| line.trim().strip_prefix("```") == Some(language))
    {
        let body = lines.by_ref().map(|(_, line)| line).take_while(|line| line.trim() != "```");
        blocks.push((number, body.map(|line| format!("{line}\n")).collect()));
    }
    blocks
}

/// The lines outside fenced blocks.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2).flat_map(str::lines)
}

/// What stands between backticks.
fn code(text: &str) -> Vec<&str> {
    prose(text).flat_map(|line| line.split('`').skip(1).step_by(2)).collect()
}

/// The names in the first column of each table whose first heading is one of these.
fn defined<'a>(page: &'a str, headings: &[&str]) -> Vec<&'a str> {
    let tables = page
        .split("\n\n")
        .map(|part| part.lines().filter_map(|row| row.strip_prefix("| ")?.split(" |").next()));
    let tables = tables.filter_map(|mut cells| headings.contains(&cells.next()?).then_some(cells));
    tables.flatten().flat_map(code).collect()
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
    if lua.starts_with("test(") {
        put(&folder.path().join("cases.lua"), lua);
        put(&folder.path().join("routes.lua"), &read(repository("scripts/gutter.lua")));
        command = shuntly(&folder, &["test", "shuntly.toml", "cases.lua"]);
    }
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

/// The names that an error offers in place of one that is like none of them.
fn offered(error: &str) -> Vec<String> {
    let known = error.split_once("expected one of: ").unwrap_or_else(|| panic!("{error}")).1;
    known.trim().split(", ").map(String::from).collect()
}

fn keys_flags_and_variables() -> Vec<String> {
    let mut names = Vec::new();
    let tables =
        ["limits", "log", "shutdown", "[listen]", "pools.a", "pools.a.embedded", "pools.a.tls"];
    let inline = ["", "listen = [{ tls.", "pools.a.servers = [{ "].map(String::from);
    for start in tables.map(|table| format!("[{table}]\n")).into_iter().chain(inline) {
        let end = if start.contains('{') { " }]" } else { "" };
        let error = check(&format!("{start}qqq = 1{end}"), "").unwrap_err();
        names.extend(offered(&error));
    }
    for command in
        ["", "demo", "check", "explain", "diff", "test", "import", "top", "watch", "inspect"]
    {
        let help = succeed(shuntly("/", &["help"]).args(command.split_terminator(' ')));
        let words = help.split(|it: char| !(it.is_alphanumeric() || "-_".contains(it)));
        names.extend(
            words.filter(|it| it.starts_with("--") || it.starts_with("SHUNTLY_")).map(String::from),
        );
        names.push(format!("shuntly {command}").trim().into());
    }
    assert!(names.len() > 90, "{names:?}");
    names
}

#[test]
fn every_key_flag_and_variable_is_in_the_reference() {
    let (mut names, page) = (keys_flags_and_variables(), read(repository("docs/configuration.md")));
    let code = code(&page);
    let is_named = |name: &String| {
        code.iter().any(|it| {
            it.trim_matches(['[', ']']) == name || format!(" {it} ").contains(&format!(" {name} "))
        })
    };
    names.retain(|name| !is_named(name));
    assert!(names.is_empty(), "docs/configuration.md lacks {names:?}");
}

#[test]
fn no_setting_flag_or_metric_is_defined_on_two_pages() {
    let mut homes = std::collections::HashMap::new();
    for path in pages() {
        let page = read(&path);
        for name in defined(&page, &["Key", "Setting", "Option", "Flag", "Metric", "Path"]) {
            let home = homes.entry(name.to_owned()).or_insert(path.clone());
            assert_eq!(*home, path, "`{name}`");
        }
    }
    assert!(homes.len() > 120, "{homes:?}");
}

#[test]
fn every_route_and_option_is_in_the_manual() {
    let error = |lua: &str| check(&config_for_scripts(), lua).unwrap_err();
    let [routing, protection, lua] =
        ["routing", "protection", "lua"].map(|page| read(repository(&format!("docs/{page}.md"))));
    let routes = offered(&error("return route.qqq"));
    assert!(routes.len() > 20);
    for route in routes {
        // Its row of a table, or its section.
        let in_routing = routing.lines().find(|line| {
            ["| ", "### "].iter().any(|start| line.starts_with(&format!("{start}`route.{route}")))
        });
        let in_protection =
            protection.split("\n## ").find(|it| it.starts_with(&format!("{route}\n")));
        let in_lua = lua.lines().find(|line| line.starts_with(&format!("| `route.{route}(")));
        let places = Vec::from_iter([in_routing, in_protection, in_lua].into_iter().flatten());
        let [place] = places[..] else { panic!("route.{route} is in {places:?}") };
        let refusal = error(&format!("route.{route} {{ qqq = 1 }}"));
        for option in
            refusal.contains("expected one of").then(|| offered(&refusal)).into_iter().flatten()
        {
            let is_named =
                place.contains(&format!("`{option}`")) || place.contains(&format!(" {option} = "));
            assert!(is_named, "route.{route} lacks `{option}`");
        }
    }
}

#[test]
fn spelling_out_a_routes_defaults_changes_nothing() {
    let explain = |route: &str, options: &str| {
        let cache = if route == "near" { "cache = pools.near," } else { "" };
        let lua = format!("return route.{route} {{ pools.main, {cache} {options} }}");
        let folder = folder(&[("s.toml", &config_for_scripts()), ("routes.lua", &lua)]);
        succeed(&mut shuntly(&folder, &["explain", "s.toml", "k"]))
    };
    let page = read(repository("docs/protection.md"));
    for route in ["lease", "near", "namespace", "chunk"] {
        let section = page.split("\n## ").find(|it| it.starts_with(route)).unwrap();
        let table = section.split("\n\n").find(|it| it.starts_with("| Option")).unwrap();
        let options =
            table.lines().filter_map(|row| match row.split('`').collect::<Vec<_>>()[..] {
                [_, name, " | ", "false", ..] => Some(format!("{name} = false,")),
                [_, name, " | ", default, ..] => Some(format!("{name} = {default:?},")),
                _ => None,
            });
        let options = String::from_iter(options);
        assert!(!options.is_empty());
        assert_eq!(explain(route, &options), explain(route, ""), "{options}");
    }
}

#[test]
fn the_paths_listed_are_those_that_the_admin_port_offers() {
    let (proxy, page) = (Proxy::with_flags(&[]), read(repository("docs/monitoring.md")));
    let mut listed =
        Vec::from_iter(defined(&page, &["Path"]).into_iter().filter_map(|it| it.split('?').next()));
    listed.iter().for_each(|path| assert_eq!(proxy.http(&format!("{path}?key=k")).0, 200));
    let hint = proxy.http("/qqq").1;
    let mut offered = Vec::from_iter(hint.split([' ', ',', '\n']).filter(|it| it.starts_with('/')));
    [&mut listed, &mut offered].into_iter().for_each(|paths| paths.sort_unstable());
    assert_eq!(listed, offered);
}

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let headings = prose(page).filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    let is_kept = |it: char| it.is_alphanumeric() || " -_".contains(it);
    headings
        .map(|(_, text)| text.to_lowercase().replace(|it| !is_kept(it), "").replace(' ', "-"))
        .collect()
}

#[test]
fn every_link_leads_somewhere_and_the_index_to_every_page() {
    for path in pages() {
        let page = read(&path);
        let links = prose(&page).flat_map(|line| line.split("](").skip(1));
        for link in links.filter_map(|rest| rest.split(')').next()).filter(|it| !it.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let leads = is_tracked(&target)
                && (anchor.is_empty() || anchors(&read(target)).contains(&anchor.into()));
            assert!(leads, "{}: {link}", path.display());
        }
    }
    let index = read(repository("docs/README.md"));
    for page in files("docs", "md").iter().filter(|page| !page.ends_with("README.md")) {
        assert_says(&index, &[&format!("]({})", page.file_name().unwrap().display())]);
    }
}

#[test]
fn every_file_test_and_metric_that_is_mentioned_exists() {
    let metrics = read(repository("docs/monitoring.md"));
    let folders =
        ["benches/", "config/", "deploy/", "fuzz/", "scripts/", "src/", "tests/", "tools/"];
    for path in pages() {
        let page = read(&path);
        let words = Vec::from_iter(
            page.split(|it: char| it.is_whitespace() || "`(){}[],:\"'".contains(it)),
        );
        for (before, word) in words.iter().zip(&words[1..]) {
            let word = word.trim_end_matches('.');
            let exists = if *before == "--test" {
                is_tracked(&repository(&format!("tests/{word}/main.rs")))
                    || is_tracked(&repository(&format!("tests/{word}.rs")))
            } else if word.starts_with("shuntly_") {
                code(&metrics).contains(&word)
            } else {
                !folders.iter().any(|it| word.starts_with(it)) || is_tracked(&repository(word))
            };
            assert!(exists, "{}: {word}", path.display());
        }
    }
}

/// Runs a line as a reader would, at the repository's root with the binary installed.
fn shell(line: &str) -> String {
    let installed = Path::new(SHUNTLY).parent().unwrap().display();
    let mut bash = Command::new("bash");
    bash.env("PATH", format!("{installed}:{}", std::env::var("PATH").unwrap()));
    succeed(bash.args(["-c", line]).current_dir(repository("")))
}

#[test]
fn every_transcript_is_what_its_command_prints() {
    let blocks = pages().into_iter().flat_map(|path| blocks(&read(path), "text"));
    let transcripts = Vec::from_iter(blocks.filter(|(_, text)| text.starts_with("$ ")));
    assert!(transcripts.len() >= 2);
    for (_, transcript) in transcripts {
        let (line, output) = transcript[2..].split_once('\n').unwrap();
        assert_eq!(shell(line), output);
    }
}

#[test]
fn the_readmes_commands_run() {
    let commands =
        String::from_iter(blocks(&read(repository("README.md")), "sh").into_iter().map(|it| it.1));
    let (mut serving, mut printed) = (Vec::new(), String::new());
    for line in commands.lines().map(|line| line.split('#').next().unwrap()) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            // `tests/operate/install` installs, `demo.rs` has the demo, and this is the last.
            ["cargo", "install", ..] | ["shuntly", "demo"] | ["scripts/test"] => {}
            ["cargo", "run", "--release"] => serving.push(Proxy::with_flags(&[])),
            ["shuntly", ref flags @ ..] => serving.push(Proxy::with_flags(flags)),
            _ => printed += &shell(&line.replace(":11211", &format!(":{}", serving[0].port))),
        }
    }
    assert_says(&printed, &["STORED\r\nVALUE k 0 2\r\nhi\r\nEND\r\n"]);
}
