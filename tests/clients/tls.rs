//! TLS on a listener, with OpenSSL as the client.

use std::fs::File;
use std::process::Command;

use crate::access::until_closed;
use crate::authority::{Authority, Identity, LOOPBACK, read};
use crate::program::{Outcome, check, finish, listener, run, with_store};
use crate::support::{Proxy, wait_until};

fn start(tls: &str, more: &str) -> Proxy {
    let config = with_store(&listener(&format!("tls = {{ {tls} }}\n{more}")));
    Proxy::with_files(&[("shuntly.toml", &config)])
}

fn visit(proxy: &Proxy, trusted: &Authority, identity: Option<&Identity>) -> Outcome {
    let (port, ca) = (proxy.port.to_string(), trusted.ca());
    let mut arguments = vec![port.as_str(), &ca];
    arguments.extend(identity.iter().flat_map(|it| [it.cert.as_str(), &it.key]));
    run("python3 tls.py", &arguments)
}

#[test]
fn tls_carries_requests_and_plain_text_is_not_served() {
    let authority = Authority::new("ca");
    let proxy = start(&authority.issue("proxy", LOOPBACK).toml(), "");
    visit(&proxy, &authority, None).done();

    let mut plain = proxy.client();
    plain.send("version\r\nget key:1\r\n");
    let reply = until_closed(plain.0.get_ref());
    assert!(
        matches!(reply[..], [] | [0x15, _, _, _, _, _, _]),
        "only an alert may come: {reply:?}"
    );
}

#[test]
fn both_versions_of_tls_work_with_users_and_on_a_unix_socket() {
    let authority = Authority::new("ca");
    let guards =
        format!("tls = {{ {} }}\nusers = \"users\"", authority.issue("proxy", LOOPBACK).toml());
    let config = with_store(&format!("[[listen]]\naddress = \"unix:cache.sock\"\n{guards}"));
    let requests = "get k\r\nset login 0 0 10\r\nann secret\r\nget k\r\nquit\r\n";
    let proxy = Proxy::with_files(&[
        ("shuntly.toml", &config),
        ("users", "ann:secret"),
        ("requests", requests),
    ]);
    for version in ["-tls1_2", "-tls1_3"] {
        let mut command = Command::new("openssl");
        command.args([
            "s_client",
            version,
            "-quiet",
            "-unix",
            "cache.sock",
            "-verify_return_error",
        ]);
        command.args(["-CAfile", &authority.ca()]).current_dir(&proxy.folder);
        let replies = finish(command.stdin(File::open(proxy.path("requests")).unwrap())).printed();
        assert_eq!(replies, "CLIENT_ERROR unauthenticated\r\nSTORED\r\nEND\r\n");
    }
}

#[test]
fn mutual_tls_admits_only_current_certificates_of_its_authority() {
    let (authority, other) = (Authority::new("ca"), Authority::new("other"));
    let tls =
        format!("{}, client_ca = {:?}", authority.issue("proxy", LOOPBACK).toml(), authority.ca());
    let proxy = start(&tls, "");
    let refused = [None, Some(other.issue("app", LOOPBACK)), Some(authority.issue_expired("old"))];
    for (earlier, identity) in refused.iter().enumerate() {
        assert!(!visit(&proxy, &authority, identity.as_ref()).passed);
        let failures = || proxy.metric("shuntly_authentication_failures_total") as usize;
        wait_until("the refusal is counted", || failures() == earlier + 1);
    }
    visit(&proxy, &authority, Some(&authority.issue("app", "DNS:app.test"))).done();
}

#[test]
fn a_stalled_handshake_is_closed_at_the_deadline() {
    let authority = Authority::new("ca");
    let proxy =
        start(&authority.issue("proxy", LOOPBACK).toml(), "[limits]\nhandshake = \"200ms\"");
    let (silent, mut halfway) = (proxy.client(), proxy.client());
    halfway.send(b"\x16\x03\x01\x02\x00\x01");
    assert_eq!(until_closed(silent.0.get_ref()), b"");
    assert_eq!(until_closed(halfway.0.get_ref()), b"");
}

#[test]
fn a_certificate_reloads_once_its_key_matches() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let (first, second) = (old.issue("proxy", LOOPBACK), new.issue("proxy", LOOPBACK));
    let proxy = start(&first.toml(), "");
    visit(&proxy, &new, None).failed_with("CERTIFICATE_VERIFY_FAILED");

    std::fs::write(&first.cert, read(&second.cert)).unwrap();
    wait_until("the half-renewed pair is refused", || proxy.log().contains("does not match"));
    visit(&proxy, &old, None).done();

    std::fs::write(&first.key, read(&second.key)).unwrap();
    wait_until("the new certificate is served", || visit(&proxy, &new, None).passed);
    visit(&proxy, &old, None).failed_with("CERTIFICATE_VERIFY_FAILED");
}

#[test]
fn a_key_of_another_certificate_is_a_config_error() {
    let authority = Authority::new("ca");
    let mixed =
        Identity { key: authority.issue("a", LOOPBACK).key, ..authority.issue("b", LOOPBACK) };
    check(&format!("[[listen]]\naddress = \"127.0.0.1:11211\"\ntls = {{ {} }}", mixed.toml()))
        .failed_with("does not match");
}
