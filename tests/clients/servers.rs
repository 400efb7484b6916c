//! TLS and authentication towards a real memcached that was started with them.

use tempfile::TempDir;

use crate::authority::{Authority, Identity, LOOPBACK, read};
use crate::program::run;
use crate::support::{Memcached, Proxy, free_port, wait_until};

fn with_tls(identity: &Identity, options: &str, flags: &[&str]) -> Memcached {
    let options = format!("ssl_chain_cert={},ssl_key={}{options}", identity.cert, identity.key);
    Memcached::on(free_port(), &[&["-Z", "-o", &options], flags].concat())
}

/// A folder and the path of a user file in it.
fn user_file() -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("users").display().to_string();
    std::fs::write(&path, "ann:secret\n").unwrap();
    (folder, path)
}

fn config(server: &Memcached, settings: &str) -> String {
    // Longer than a test waits: a refusal must fail requests without the timeout's help.
    let patience = "timeout = \"10m\"\nprobe_interval = \"100ms\"";
    format!("threads = 1\n[pools.main]\nservers = [{:?}]\n{patience}\n{settings}", server.address())
}

#[track_caller]
fn assert_serves(server: &Memcached, settings: &str) {
    let proxy = Proxy::start(&config(server, settings), "");
    run("python3 clients.py pymemcache", &[&proxy.port.to_string()]).done();
}

#[track_caller]
fn assert_refused(proxy: &Proxy, cause: &str) {
    wait_until(&format!("the log says {cause:?}"), || {
        let reply = proxy.client().set("k", "v");
        assert!(reply.starts_with("SERVER_ERROR"), "{reply}");
        proxy.log().contains(cause)
    });
}

#[test]
fn tls_verifies_the_address_or_a_given_name() {
    let authority = Authority::new("ca");
    for (file, subject, name) in
        [("a", LOOPBACK, ""), ("b", "DNS:cache.test", ", name = \"cache.test\"")]
    {
        let server = with_tls(&authority.issue(file, subject), "", &[]);
        assert_serves(&server, &format!("tls = {{ ca = {:?}{name} }}", authority.ca()));
    }
}

#[test]
fn a_wrong_name_an_expired_certificate_and_another_authority_are_refused() {
    let (authority, other) = (Authority::new("ca"), Authority::new("other"));
    for (identity, name, cause) in [
        (authority.issue("a", "DNS:cache.test"), "", "not valid for name"),
        (authority.issue("b", LOOPBACK), ", name = \"cache.test\"", "not valid for name"),
        (authority.issue_expired("c"), "", "expired"),
        (other.issue("d", LOOPBACK), "", "UnknownIssuer"),
    ] {
        let server = with_tls(&identity, "", &[]);
        let settings = format!("tls = {{ ca = {:?}{name} }}", authority.ca());
        assert_refused(&Proxy::start(&config(&server, &settings), ""), cause);
    }
}

#[test]
fn a_server_can_demand_a_certificate_and_a_password() {
    let (authority, (_folder, users)) = (Authority::new("ca"), user_file());
    let demand = format!(",ssl_verify_mode=2,ssl_ca_cert={}", authority.ca());
    let server = with_tls(&authority.issue("server", LOOPBACK), &demand, &["-Y", &users]);
    let settings = |identity: &str| {
        format!(
            "username = \"ann\"\npassword = \"secret\"\ntls = {{ ca = {:?}{identity} }}",
            authority.ca()
        )
    };
    assert_serves(&server, &settings(&format!(", {}", authority.issue("proxy", LOOPBACK).toml())));
    assert_refused(&Proxy::start(&config(&server, &settings("")), ""), "server is down");
}

#[test]
fn wrong_or_missing_credentials_are_refused_and_stay_out_of_the_log() {
    let (_folder, users) = user_file();
    let server = Memcached::on(free_port(), &["-Y", &users]);
    assert_serves(&server, "username = \"ann\"\npassword = \"secret\"");
    for (settings, cause) in [
        ("username = \"ann\"\npassword = \"secret2\"", "refused the user name or password"),
        ("username = \"eve\"\npassword = \"secret\"", "refused the user name or password"),
        ("", "requires a user name and password"),
    ] {
        let proxy = Proxy::start(&config(&server, settings), "");
        assert_refused(&proxy, cause);
        assert!(!proxy.log().contains("secret"));
    }
}

#[test]
fn a_login_leaves_the_items_of_a_server_that_wants_none_alone() {
    let server = Memcached::start();
    assert_eq!(server.client().set("auth", "the application's"), "STORED");
    let proxy = Proxy::start(&config(&server, "username = \"ann\"\npassword = \"secret\""), "");
    assert_eq!(proxy.client().set("k", "v"), "STORED");
    assert_eq!(server.client().get("shuntly:login"), None);
    assert_eq!(proxy.client().get("auth").as_deref(), Some("the application's"));
}

#[test]
fn the_password_file_and_the_authority_reload() {
    let (authority, other, (_folder, users)) =
        (Authority::new("ca"), Authority::new("other"), user_file());
    let server = with_tls(&authority.issue("server", LOOPBACK), "", &["-Y", &users]);
    let config = config(
        &server,
        "username = \"ann\"\npassword_file = \"password\"\ntls = { ca = \"ca.pem\" }",
    );
    let proxy = Proxy::with_files(&[
        ("shuntly.toml", &config),
        ("password", "old\n"),
        ("ca.pem", &read(&authority.ca())),
    ]);
    let stores = || proxy.client().set("k", "v") == "STORED";
    assert_refused(&proxy, "refused the user name or password");

    proxy.write("password", "secret\n");
    wait_until("the new password is used", stores);
    proxy.write("ca.pem", &read(&other.ca()));
    wait_until("the server is no longer trusted", || !stores());
    proxy.write("ca.pem", &read(&authority.ca()));
    wait_until("the server is trusted again", stores);
}
