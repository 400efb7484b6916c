//! Follows `docs/tutorial.md` in one shell, as its reader does, with free ports in place of its own.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, kill_process_group};

use crate::manual::blocks;
use crate::rig::*;
use crate::support::*;

const PORTS: [&str; 5] = ["11211", "9150", "11301", "11302", "11303"];

struct Shell {
    bash: Process,
    output: BufReader<ChildStdout>,
}

impl Shell {
    fn start(folder: &Path, listen: u16, admin: u16) -> Self {
        let installed = Path::new(SHUNTLY).parent().unwrap().display();
        let mut bash = Command::new("bash");
        bash.env("PATH", format!("{installed}:{}", std::env::var("PATH").unwrap()))
            .env("SHUNTLY_LISTEN", format!("127.0.0.1:{listen}"))
            .env("SHUNTLY_ADMIN", format!("127.0.0.1:{admin}"))
            .current_dir(folder)
            .process_group(0);
        let mut bash = bash.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(bash.stdout.take().unwrap()), bash: Process(bash) }
    }

    fn run(&mut self, command: &str) -> String {
        let mut input = self.bash.0.stdin.as_ref().unwrap();
        writeln!(input, "{{ {command}\n}} 2>&1 </dev/null; printf '\\0'").unwrap();
        let mut printed = Vec::new();
        self.output.read_until(0, &mut printed).unwrap();
        assert_eq!(printed.pop(), Some(0), "the shell has ended");
        String::from_utf8(printed).unwrap().replace('\r', "")
    }

    /// A reader is slower than a start, a reload or a refill, so the command gets further tries.
    fn expect(&mut self, command: &str, expected: &str) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let printed = self.run(command);
            if printed == expected {
                return;
            }
            assert!(Instant::now() < deadline, "`{command}` printed\n{printed}and not\n{expected}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.bash.0), Signal::KILL);
    }
}

#[test]
fn the_tutorials_commands_print_what_it_shows() {
    let mut ports = PORTS.map(|_| free_port());
    // The page sorts lines by port.
    ports.sort_unstable();
    let with_free_port = |word: &str| {
        let digits = word.trim_end_matches(|it: char| !it.is_ascii_digit());
        let port = PORTS.iter().position(|it| *it == digits).map(|index| ports[index]);
        port.map_or(word.into(), |port| word.replace(digits, &port.to_string()))
    };
    let page = read(repository("docs/tutorial.md"));
    let words = page.split_inclusive(|it: char| !it.is_ascii_digit());
    let page = String::from_iter(words.map(with_free_port));
    let kinds = ["sh", "console", "toml", "lua"];
    let steps = kinds.map(|kind| blocks(&page, kind).into_iter().map(move |it| (it, kind)));
    let mut steps = Vec::from_iter(steps.into_iter().flatten());
    steps.sort();
    assert!(steps.len() > 15);

    let folder = folder(&[]);
    let mut shell = Shell::start(folder.path(), ports[0], ports[1]);
    for ((_, text), kind) in steps {
        match kind {
            "sh" => {
                shell.run(&text);
                // Those that it has started in the background.
                for line in text.lines().filter(|line| line.starts_with("shuntly ")) {
                    let port = ports.into_iter().find(|it| line.contains(&format!(":{it} ")));
                    wait_until(line, || listens(port.unwrap_or(ports[0])));
                }
            }
            "console" => format!("\n{}", text.trim_end()).split("\n$ ").skip(1).for_each(|step| {
                let step = format!("{step}\n");
                let (command, expected) = step.split_once('\n').unwrap();
                shell.expect(command, expected);
            }),
            _ => {
                let name = if kind == "toml" { "shuntly.toml" } else { "routes.lua" };
                put(&Path::new(shell.run("pwd").trim()).join(name), &text);
            }
        }
    }
    assert!(!ports.into_iter().any(listens), "the tutorial leaves a process running");
}
