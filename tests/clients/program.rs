//! Runs other programs to their end, among them the clients in `programs/`.

use std::process::{Command, Output};

use crate::support::SHUNTLY;

pub struct Outcome {
    pub passed: bool,
    pub out: String,
    pub err: String,
}

impl Outcome {
    /// Requires success, and returns what was printed.
    #[track_caller]
    pub fn printed(self) -> String {
        assert!(self.passed, "the program failed:\n{}{}", self.out, self.err);
        self.out
    }

    /// Requires that one of `programs/` reached its last line.
    #[track_caller]
    pub fn done(self) {
        assert_eq!(self.printed(), "done\n");
    }

    #[track_caller]
    pub fn failed_with(self, cause: &str) {
        let output = self.out + &self.err;
        assert!(!self.passed && output.contains(cause), "expected {cause:?}:\n{output}");
    }
}

#[track_caller]
pub fn finish(command: &mut Command) -> Outcome {
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    match command.output() {
        Ok(Output { status, stdout, stderr }) => {
            Outcome { passed: status.success(), out: text(stdout), err: text(stderr) }
        }
        Err(error) => panic!("cannot run {command:?}: {error}; scripts/test installs it"),
    }
}

/// Runs `line`, split at spaces, in `programs/`.
#[track_caller]
pub fn run(line: &str, more: &[&str]) -> Outcome {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/programs"));
    finish(command.args(words).args(more))
}

/// `shuntly check` on a config of these tables and an embedded pool. It opens no socket.
pub fn check(tables: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("shuntly.toml"), with_store(tables)).unwrap();
    std::fs::write(folder.path().join("users"), "ann:secret\n").unwrap();
    finish(Command::new(SHUNTLY).args(["check", "shuntly.toml"]).current_dir(&folder))
}

pub fn with_store(tables: &str) -> String {
    format!("threads = 2\n{tables}\n[pools.main]\nembedded = {{}}\n")
}

/// A TCP listener with these settings, for `Proxy::with_files`.
pub fn listener(settings: &str) -> String {
    format!("[[listen]]\naddress = \"127.0.0.1:${{PORT}}\"\n{settings}\n")
}
