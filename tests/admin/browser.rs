//! Headless Chromium, driven through ChromeDriver's WebDriver protocol.

use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, getuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Client, PATIENCE, Process, Proxy, Signal, free_port, wait_until};

/// Chromium is heavy, so the tests take turns.
static TURN: Mutex<()> = Mutex::new(());

pub const DESKTOP: (u32, u32) = (1360, 900);
/// The narrowest that WCAG asks for.
pub const PHONE: (u32, u32) = (320, 700);

pub struct Browser {
    driver: Process,
    port: u16,
    session: String,
    _files: TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Browser {
    pub fn start() -> Self {
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let (port, files) = (free_port(), tempfile::tempdir().unwrap());
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).env("TMPDIR", files.path()).process_group(0);
        let driver = Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()));
        let mut browser = Self { driver, port, session: String::new(), _files: files, _turn: turn };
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
        browser.resize(DESKTOP);
        browser
    }

    /// Opens the proxy's status page, and waits until it is drawn.
    pub fn open(&self, proxy: &Proxy) {
        self.post("/url", json!({ "url": format!("http://127.0.0.1:{}/", proxy.admin) }));
        self.wait_for("#facts", "version");
    }

    fn emulate(&self, what: &str, params: Value) {
        self.post(
            "/goog/cdp/execute",
            json!({ "cmd": format!("Emulation.{what}"), "params": params }),
        );
    }

    pub fn resize(&self, (width, height): (u32, u32)) {
        let size =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.emulate("setDeviceMetricsOverride", size);
    }

    /// `light` or `dark`.
    pub fn prefer(&self, scheme: &str) {
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        self.emulate("setEmulatedMedia", json!({ "features": features }));
    }

    /// Saves the whole page as `NAME.png`, if `SCREENSHOTS` names a folder.
    pub fn photograph(&self, name: &str) {
        let Ok(folder) = std::env::var("SCREENSHOTS") else { return };
        let clip =
            "({ x: 0, y: 0, width: innerWidth, height: document.body.scrollHeight, scale: 1 })";
        let params = json!({ "captureBeyondViewport": true, "clip": self.evaluate(clip) });
        let command = json!({ "cmd": "Page.captureScreenshot", "params": params });
        let image = self.post("/goog/cdp/execute", command);
        let image = BASE64_STANDARD.decode(image["data"].as_str().unwrap()).unwrap();
        std::fs::write(format!("{folder}/{name}.png"), image).unwrap();
    }

    /// Whether all of the first element that the selector matches is in the window.
    pub fn is_in_view(&self, selector: &str) -> bool {
        let fits = "({ top, bottom }) => top >= 0 && bottom <= innerHeight && top < bottom";
        self.evaluate(&format!(
            "({fits})(document.querySelector({selector:?}).getBoundingClientRect())"
        )) == true
    }

    /// The WebDriver reference of the first element that the selector matches.
    fn element(&self, selector: &str) -> Value {
        self.post("/element", json!({ "using": "css selector", "value": selector }))
    }

    fn act(&self, selector: &str, action: &str, body: Value) {
        let found = self.element(selector);
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{id}/{action}"), body);
    }

    pub fn click(&self, selector: &str) {
        self.act(selector, "click", json!({}));
    }

    /// Moves the mouse over the element.
    pub fn point_at(&self, selector: &str) {
        self.evaluate(&format!(
            "document.querySelector({selector:?}).scrollIntoView({{ block: 'nearest' }})"
        ));
        let step =
            json!({ "type": "pointerMove", "origin": self.element(selector), "x": 0, "y": 0 });
        self.post(
            "/actions",
            json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": [step] }] }),
        );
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
        let mut last = Vec::new();
        wait_until(&format!("{selector} shows {text:?}"), || {
            work();
            let shown = self.texts(selector);
            if shown != last {
                println!("{selector} shows {shown:?}");
            }
            last = shown;
            last.iter().any(|shown| shown.contains(text))
        });
    }

    /// Types into the element, as a user does.
    pub fn fill(&self, selector: &str, text: &str) {
        self.act(selector, "clear", json!({}));
        self.act(selector, "value", json!({ "text": text }));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium's processes are in the driver's group, and would outlive it.
        let _ = kill_process_group(Pid::from_child(&self.driver.0), Signal::KILL);
    }
}
