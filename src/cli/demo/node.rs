//! The demo's child processes. Each ends with the demo, however that ends, and leaves no file.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use tokio::net::TcpSocket;

use crate::config::Flags;
use crate::supervisor;

const PATIENCE: Duration = Duration::from_secs(30);

/// A free port on loopback. It stays bound without listening, so a node can listen on it, and the
/// kernel gives it to nobody else while that node is dead.
pub struct Port {
    pub address: SocketAddr,
    _bound: TcpSocket,
}

impl Port {
    pub fn reserve() -> Result<Self, String> {
        let reserve = || {
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
            Ok(Self { address: socket.local_addr()?, _bound: socket })
        };
        reserve().map_err(|error: io::Error| format!("cannot find a free port: {error}"))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(formatter)
    }
}

/// A shuntly process with one listener.
pub struct Node {
    pub port: Port,
    config: String,
    process: Child,
}

impl Node {
    pub fn start(settings: &str) -> Result<Self, String> {
        let port = Port::reserve()?;
        let config = format!("threads = 1\nlisten = [{{ address = '{port}' }}]\n{settings}");
        Ok(Self { process: spawn(&config, &port)?, port, config })
    }

    pub fn restart(&mut self) -> Result<(), String> {
        self.process = spawn(&self.config, &self.port)?;
        Ok(())
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn spawn(config: &str, port: &Port) -> Result<Child, String> {
    // In a group of its own it does not get Ctrl-C, and so logs nothing after the shell's prompt.
    let spawned = std::env::current_exe().and_then(|program| {
        let mut command = Command::new(program);
        command.args(["demo", "--node", config]).stdin(Stdio::piped()).process_group(0).spawn()
    });
    let mut process = spawned.map_err(|error| format!("cannot start a process: {error}"))?;
    let deadline = Instant::now() + PATIENCE;
    while TcpStream::connect(port.address).is_err() {
        if !matches!(process.try_wait(), Ok(None)) || Instant::now() > deadline {
            return Err(format!("the demo's process for {port} did not start"));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(process)
}

/// Serves until standard input ends. Only the demo holds the other end of that pipe.
pub fn serve(config: &str) -> Result<(), String> {
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    });
    let file = in_memory(config).map_err(|error| format!("cannot keep the config: {error}"))?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    supervisor::run(Flags { config: Some(path.into()), ..Flags::default() })
}

fn in_memory(text: &str) -> io::Result<File> {
    let mut file = File::from(memfd_create("shuntly.toml", MemfdFlags::CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    Ok(file)
}
