//! `shuntly demo` does what it tells its reader, and leaves nothing behind.

use std::io::Write;
use std::process::Stdio;

use tempfile::{NamedTempFile, TempDir};

use crate::rig::*;
use crate::support::*;

struct Demo {
    process: Process,
    output: NamedTempFile,
    folder: TempDir,
}

impl Demo {
    fn start() -> Self {
        let (folder, output) = (folder(&[]), NamedTempFile::new().unwrap());
        let file = || output.as_file().try_clone().unwrap();
        let mut command = shuntly(&folder, &["demo"]);
        // Settings that are meant for a real proxy must not reach the demo's.
        command.env("SHUNTLY_DIR", "items").env("TMPDIR", folder.path());
        let process = command.stdin(Stdio::piped()).stdout(file()).stderr(file()).spawn().unwrap();
        let demo = Self { process: Process(process), output, folder };
        demo.wait_for(0, "Ctrl-C");
        demo
    }

    fn printed(&self) -> String {
        read(self.output.path())
    }

    /// Returns all that was printed from the text on.
    #[track_caller]
    fn wait_for(&self, from: usize, text: &str) -> String {
        wait_until(text, || self.printed()[from..].contains(text));
        self.printed()[from..].split_once(text).unwrap().1.into()
    }

    /// Returns how much had been printed before.
    fn enter(&mut self, line: &str) -> usize {
        let before = self.printed().len();
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{line}").unwrap();
        before
    }

    /// The port on the introduction's line with this label.
    fn port(&self, label: &str) -> u16 {
        let rest = self.wait_for(0, &format!("\n  {label} "));
        rest.lines().next().unwrap().split_once("127.0.0.1:").unwrap().1.parse().unwrap()
    }

    fn page(&self, path: &str) -> String {
        let mut client = Client::connect(self.port("status page"));
        client.send(format!("GET {path} HTTP/1.0\r\n\r\n"));
        String::from_utf8(client.rest()).unwrap()
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the demo printed:\n{}", self.printed());
        }
    }
}

#[test]
fn one_dead_server_costs_no_hits_and_a_second_does() {
    let mut demo = Demo::start();
    wait_until("the servers are whole", || demo.page("/safe-to-restart").contains(" 200 "));
    let killed = demo.enter("2");
    demo.wait_for(killed, "server is down");
    let down = format!("shuntly_server_up{{server=\"127.0.0.1:{}\"}} 0", demo.port("server 2"));
    assert_says(&demo.page("/metrics"), &[&down]);
    let report = demo.wait_for(demo.printed().len(), "the client saw ");
    let counts = Vec::from_iter(report.split(' ').filter_map(|it| it.parse::<u32>().ok()).take(4));
    let [hits, misses, _, errors] = counts[..] else { panic!("{report}") };
    // On a busy machine a write can be late, which costs its key a miss.
    assert!(hits > 10 * misses && errors == 0, "{report}");

    let started = demo.enter("2");
    demo.wait_for(started, "server is refilled");
    assert!(Client::connect(demo.port("server 2")).stat("curr_items") > 500);

    let mistyped = demo.enter("4");
    demo.wait_for(mistyped, "type 1, 2 or 3");
    let both = demo.enter("1\n3");
    let has_errors = |line: &str| line.ends_with(" errors") && !line.ends_with(" 0 errors");
    wait_until("the client sees errors", || demo.printed()[both..].lines().any(has_errors));
}

#[test]
fn nothing_outlives_the_demo() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let mut demo = Demo::start();
        let ports =
            ["status page", "proxy", "server 1", "server 2", "server 3"].map(|it| demo.port(it));
        // The end of its input, as in a container without a terminal, does not end it.
        demo.process.0.stdin = None;
        demo.wait_for(0, "the client saw");
        assert!(ports.into_iter().all(listens));
        let id = demo.process.0.id();
        let children = read(format!("/proc/{id}/task/{id}/children"));
        assert_eq!(children.split_whitespace().count(), 4);
        demo.process.signal(signal);
        // A container's first process may never collect them, so a zombie counts as gone.
        let runs = |id| std::fs::read_link(format!("/proc/{id}/exe")).is_ok();
        wait_until("its processes have ended", || !children.split_whitespace().any(runs));
        assert_eq!(std::fs::read_dir(&demo.folder).unwrap().count(), 0);
    }
}
