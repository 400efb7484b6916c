//! Where memcached's TLS needs care: requests that follow a value, and second connections.

use crate::authority::{Authority, LOOPBACK};
use crate::support::{Memcached, Proxy, free_port};

#[test]
fn no_request_stalls_behind_a_value_over_tls() {
    let authority = Authority::new("ca");
    let identity = authority.issue("server", LOOPBACK);
    let options = format!("ssl_chain_cert={},ssl_key={}", identity.cert, identity.key);
    let server = Memcached::on(free_port(), &["-Z", "-o", &options]);
    let pool = format!("servers = [{:?}]\ntls = {{ ca = {:?} }}", server.address(), authority.ca());
    let proxy = Proxy::start(&format!("[pools.main]\n{pool}\ntimeout = '10s'"), "");
    let (mut client, mut random) = (proxy.client(), fastrand::Rng::with_seed(1));
    // Values that span records, small ones that fall across a record's end, and a full socket.
    let mut batches = vec![vec![20_000], vec![9_000; 2], vec![600_000; 12]];
    batches.extend((16_350..16_390).map(|len| vec![len]));
    batches.extend((0..60).map(|_| Vec::from_iter((0..60).map(|_| random.usize(..1 << 12)))));
    for lengths in batches {
        let set = |len: &usize| format!("set k 0 0 {len}\r\n{}\r\nget a b\r\n", "v".repeat(*len));
        let sent = String::from_iter(lengths.iter().map(set));
        client.send(sent);
        for len in &lengths {
            assert_eq!([client.line(), client.line()], ["STORED", "END"], "{len} of {lengths:?}");
        }
    }
}

#[test]
fn every_connection_is_accepted_by_a_server_that_demands_a_certificate() {
    let authority = Authority::new("ca");
    let (own, ca) = (authority.issue("server", LOOPBACK), authority.ca());
    let options = format!("ssl_chain_cert={},ssl_key={},ssl_ca_cert={ca}", own.cert, own.key);
    let server = Memcached::on(free_port(), &["-Z", "-o", &options, "-o", "ssl_verify_mode=2"]);
    let tls = format!("tls = {{ ca = {ca:?}, {} }}", authority.issue("proxy", LOOPBACK).toml());
    let pool = format!("servers = [{:?}]\nconnections = 4\n{tls}", server.address());
    let proxy = Proxy::start(&format!("[pools.main]\n{pool}\ntimeout = '10s'"), "");
    let mut client = proxy.client();
    (0..40).for_each(|key| assert_eq!(client.set(&format!("k{key}"), "v"), "STORED"));
}
