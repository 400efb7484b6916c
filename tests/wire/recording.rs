//! Stands in for a server that Debian lacks, by giving its answers to the lines that it knows.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use crate::support::Proxy;

/// Starts a server that gives each connection to `serve`. Returns its address.
pub fn listen(serve: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) -> String {
    let (listener, serve) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(serve));
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten().take(200) {
            let serve = serve.clone();
            std::thread::spawn(move || stream.set_nodelay(true).and_then(|()| serve(stream)));
        }
    });
    address
}

/// A proxy whose clients share one connection, and which marks the server down at its first failure.
pub fn strict(address: &str, settings: &str) -> Proxy {
    let timeout = if settings.contains("timeout") { "" } else { "timeout = '30s'" };
    let pool = format!("servers = ['{address}']\nmax_failures = 1\nprobe_interval = '20ms'");
    Proxy::start(&format!("threads = 1\n[pools.main]\n{pool}\n{timeout}\n{settings}"), "")
}

#[track_caller]
pub fn assert_blameless(proxy: &Proxy) {
    assert_eq!(proxy.metric("shuntly_server_errors_total"), 0.0);
    assert_eq!(proxy.metric("shuntly_server_state_changes_total"), 0.0);
}

pub struct Recording {
    pub address: String,
    heard: Arc<Mutex<Vec<String>>>,
}

impl Recording {
    /// Each line that starts like the first of a pair gets the second, with `|` for CR LF and `.`
    /// at the end for a hang-up. The first pair that fits counts. Every value is `x`.
    pub fn play(pairs: &'static [(&str, &str)]) -> Self {
        let heard = Arc::<Mutex<Vec<String>>>::default();
        let record = heard.clone();
        let address = listen(move |mut stream| {
            for line in BufReader::new(stream.try_clone()?).lines() {
                let line = line? + "|";
                if line != "x|" {
                    let (_, answer) = pairs.iter().find(|(it, _)| line.starts_with(it)).unwrap();
                    record.lock().unwrap().push(line);
                    stream
                        .write_all(answer.trim_end_matches('.').replace('|', "\r\n").as_bytes())?;
                    if answer.ends_with('.') {
                        break;
                    }
                }
            }
            Ok(())
        });
        Self { address, heard }
    }

    pub fn times_heard(&self, start: &str) -> usize {
        self.heard.lock().unwrap().iter().filter(|line| line.starts_with(start)).count()
    }
}
