//! A real twemproxy, which is also a real server without meta commands.

use std::net::TcpStream;
use std::process::Command;

use super::{Memcached, Process, free_port, wait_until};

pub struct Twemproxy {
    pub process: Process,
    pub port: u16,
    pub servers: String,
}

impl Twemproxy {
    pub fn over(servers: &[&Memcached]) -> Self {
        let servers = servers.iter().map(|it| format!("   - {}:1\n", it.address())).collect();
        Self::on(free_port(), servers)
    }

    pub fn on(port: u16, servers: String) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let yaml = format!("main:\n  listen: 127.0.0.1:{port}\n  hash: md5\n  servers:\n{servers}");
        std::fs::write(folder.path().join("config"), yaml).unwrap();
        let mut command = Command::new("nutcracker");
        // Debian puts it outside an ordinary user's path.
        command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
        command.args(["-a", "127.0.0.1", "-s", &free_port().to_string()]).current_dir(&folder);
        let process = Process::spawn(command.args(["-c", "config", "-o", "log", "-p", "pid"]));
        wait_until("twemproxy listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { process, port, servers }
    }
}
