//! A network of one test's own, in which packets can be dropped.
//!
//! The test runs again in a child, inside new user and network namespaces. They have no name, so
//! the kernel removes them with their last process, however the test ends.

use std::net::TcpStream;
use std::process::Command;

/// Set for the child, to the namespace that it must have left.
const OUTSIDE: &str = "SHUNTLY_TEST_OUTSIDE";
/// Not mapped to root, or memcached would try to become a user that does not exist there.
const UNSHARE: &str = "--user --map-user=1 --map-group=1 --keep-caps --net";

/// Only [`isolated`] makes one, so these commands never touch the machine's own network.
pub struct Network(());

pub fn isolated(test: impl FnOnce(&Network)) {
    let here = std::fs::read_link("/proc/self/ns/net").unwrap();
    if let Some(outside) = std::env::var_os(OUTSIDE) {
        assert_ne!(here, outside, "still in the machine's own network");
        return test(&Network::set_up());
    }
    let mut child = Command::new("unshare");
    child.args(UNSHARE.split(' ')).arg(std::env::current_exe().unwrap()).env(OUTSIDE, here);
    child.args(["--exact", "--include-ignored", "--nocapture"]);
    let output = child.arg(std::thread::current().name().unwrap()).output().expect("unshare runs");
    let [printed, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(
        printed.contains("running 1 test"),
        "this test needs user and network namespaces, and `unshare {UNSHARE}` said: {errors}"
    );
    assert!(output.status.success(), "{printed}{errors}");
}

impl Network {
    fn set_up() -> Self {
        let network = Self(());
        // Packets of Ethernet's size, so that a value spans many, and quick retransmission.
        network.run("ip link set lo up mtu 1500 gso_max_segs 1");
        for range in ["127.0.0.0/8", "127.0.0.1"] {
            network.run(&format!("ip route replace local {range} dev lo table local rto_min 5ms"));
        }
        network.run("nft add table ip test");
        // On the way in, since a drop on the way out is reported to the sender.
        network.run("nft add chain ip test faults { type filter hook input priority 0 ; }");
        network
    }

    /// Returns what the command printed.
    pub fn run(&self, command: &str) -> String {
        let mut words = command.split(' ');
        let output = Command::new(words.next().unwrap()).args(words).output();
        let output = output.unwrap_or_else(|error| {
            panic!("cannot run `{command}`: {error}; scripts/test installs it")
        });
        assert!(output.status.success(), "{command}: {}", output.stderr.escape_ascii());
        String::from_utf8(output.stdout).unwrap()
    }

    /// Silently drops the packets that match, such as `tcp dport 80`.
    pub fn discard(&self, matching: &str) {
        self.run(&format!("nft add rule ip test faults {matching} counter drop"));
    }

    /// Drops this share of the TCP packets to and from a port.
    pub fn lose(&self, port: u16, percent: u8) {
        for side in ["dport", "sport"] {
            self.discard(&format!("tcp {side} {port} numgen random mod 100 <= {}", percent - 1));
        }
    }

    /// Drops every packet to and from a port that something listens on.
    pub fn cut(&self, port: u16) {
        self.lose(port, 100);
    }

    /// Names both ends, since a later connection to another server may get the same local port.
    pub fn cut_connection(&self, stream: &TcpStream) {
        let [near, far] = [stream.local_addr(), stream.peer_addr()].map(|it| it.unwrap().port());
        for (from, to) in [(near, far), (far, near)] {
            self.discard(&format!("tcp sport {from} tcp dport {to}"));
        }
    }

    /// Ends every fault. Fails if no packet was dropped.
    pub fn heal(&self) {
        let rules = self.run("nft list chain ip test faults");
        let mut counts = rules.split("counter packets ").skip(1);
        assert!(counts.any(|it| !it.starts_with("0 ")), "nothing was dropped: {rules}");
        self.run("nft flush chain ip test faults");
    }
}
