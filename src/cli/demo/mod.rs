//! `shuntly demo`: three caches, a proxy and a client, all from this one program.

mod node;
mod traffic;

use std::sync::mpsc;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use self::node::{Node, Port};
use self::traffic::Traffic;
use super::print;
use crate::supervisor;

const REPORT_EVERY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Arguments {
    /// Be one of the demo's processes, with this text as the config
    #[arg(long, hide = true)]
    node: Option<String>,
}

pub fn run(arguments: Arguments) -> Result<(), String> {
    if let Some(config) = arguments.node {
        return node::serve(&config);
    }
    exit_on_signal()?;
    let mut servers = [cache()?, cache()?, cache()?];
    let admin = Port::reserve()?;
    let mut proxy = Node::start(&format!(
        "admin = '{admin}'\npools.main = {{ servers = {:?}, replicas = 2 }}",
        servers.each_ref().map(|server| server.port.to_string())
    ))?;
    let mut traffic = Traffic::start(proxy.port.address)?;
    print(&introduction(&servers, &proxy, &admin))?;
    let typed = typed_lines();
    loop {
        let tally = traffic.run_for(REPORT_EVERY, || {
            typed.try_iter().try_for_each(|line| obey(line.trim(), &mut servers))
        });
        if !proxy.is_running() {
            return Err("the demo's proxy has stopped".into());
        }
        print(&format!("the client saw {}\n", tally?))?;
    }
}

/// A container's first process ignores a signal that it has no handler for.
fn exit_on_signal() -> Result<(), String> {
    let (sender, listening) = mpsc::channel();
    std::thread::spawn(move || {
        let waited = supervisor::runtime().and_then(|runtime| {
            runtime.block_on(async {
                let listen =
                    |kind| signal(kind).map_err(|error| format!("cannot handle signals: {error}"));
                let mut interrupt = listen(SignalKind::interrupt())?;
                let mut terminate = listen(SignalKind::terminate())?;
                let _ = sender.send(Ok(()));
                tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
                std::process::exit(0)
            })
        });
        sender.send(waited)
    });
    listening.recv().map_err(|error| error.to_string())?
}

fn cache() -> Result<Node, String> {
    Node::start("admin = 'off'\nlog.level = 'warn'\npools.main.embedded = {}")
}

fn introduction(servers: &[Node], proxy: &Node, admin: &Port) -> String {
    let servers = (1..).zip(servers).map(|(n, it)| format!("  server {n}     {}\n", it.port));
    format!(
        "\nA proxy keeps each key on two of three cache servers, and a client sends it traffic.\n\n  \
         status page  http://{admin}\n  \
         proxy        {}\n{}\n\
         Open the page. Then type 1, 2 or 3 and Enter to kill that server, and again to start it\n\
         empty. One dead server costs no hits, and a second does. Ctrl-C ends the demo.\n\n",
        proxy.port,
        String::from_iter(servers)
    )
}

/// Without a terminal there are no lines, and the demo goes on all the same.
fn typed_lines() -> mpsc::Receiver<String> {
    let (sender, receiver) = mpsc::sync_channel(0);
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    receiver
}

fn obey(line: &str, servers: &mut [Node]) -> Result<(), String> {
    let Some((n, server)) = (1..).zip(servers).find(|(n, _)| line.parse() == Ok(*n)) else {
        return print("type 1, 2 or 3 to kill or start that server, or Ctrl-C to end the demo\n");
    };
    if server.is_running() {
        server.kill();
        print(&format!("killed server {n}, {}; type {n} to start it again\n", server.port))
    } else {
        server.restart()?;
        print(&format!("started server {n}, {}, with no items\n", server.port))
    }
}
