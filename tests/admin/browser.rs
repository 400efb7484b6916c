//! Headless Chromium, driven through ChromeDriver's WebDriver protocol.

use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, getuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Client, PATIENCE, Process, Signal, free_port, wait_until};

pub struct Browser {
    driver: Process,
    port: u16,
    session: String,
    _files: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let (port, files) = (free_port(), tempfile::tempdir().unwrap());
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).env("TMPDIR", files.path()).process_group(0);
        let driver = Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()));
        let mut browser = Self { driver, port, session: String::new(), _files: files };
        wait_until("chromedriver listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        let mut args =
            vec!["--headless", "--disable-gpu", "--disable-quic", "--disable-dev-shm-usage"];
        args.extend([
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
        ]);
        args.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        // Chromium's sandbox refuses to run as root.
        args.extend(getuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({ "goog:chromeOptions": { "args": args }, "goog:loggingPrefs": { "browser": "WARNING" } });
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        let (mut client, body) = (Client::connect(self.port), body.to_string());
        client.0.get_ref().set_read_timeout(Some(4 * PATIENCE)).unwrap();
        let head = format!("POST /session{}{path} HTTP/1.1\r\nHost: 127.0.0.1", self.session);
        client.send(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()));
        let head = Vec::from_iter(
            std::iter::repeat_with(|| client.line()).take_while(|line| !line.is_empty()),
        );
        let length = head.iter().find_map(|line| {
            line.to_lowercase().strip_prefix("content-length:")?.trim().parse().ok()
        });
        let mut answer: Value = serde_json::from_slice(&client.bytes(length.unwrap())).unwrap();
        assert!(head[0].contains(" 200 "), "{path}: {answer}");
        answer["value"].take()
    }

    /// The value of a JavaScript expression in the page.
    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// The text of each element that the selector matches.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let all =
            format!("Array.from(document.querySelectorAll({selector:?}), (it) => it.textContent)");
        serde_json::from_value(self.evaluate(&all)).unwrap()
    }

    #[track_caller]
    pub fn wait_for(&self, selector: &str, text: &str) {
        self.wait_while(selector, text, || std::thread::sleep(Duration::from_millis(50)));
    }

    /// Repeats `work` until an element that the selector matches holds the text.
    #[track_caller]
    pub fn wait_while(&self, selector: &str, text: &str, mut work: impl FnMut()) {
        wait_until(&format!("{selector} shows {text:?}"), || {
            work();
            self.texts(selector).iter().any(|shown| shown.contains(text))
        });
    }

    /// Types into the element, as a user does.
    pub fn fill(&self, selector: &str, text: &str) {
        let found = self.post("/element", json!({ "using": "css selector", "value": selector }));
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{id}/clear"), json!({}));
        self.post(&format!("/element/{id}/value"), json!({ "text": text }));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium's processes are in the driver's group, and would outlive it.
        let _ = kill_process_group(Pid::from_child(&self.driver.0), Signal::KILL);
    }
}
