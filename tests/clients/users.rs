//! Logging in to a listener, by text authentication and by SASL PLAIN.

use crate::access::until_closed;
use crate::program::{listener, run, with_store};
use crate::support::{Client, Proxy, wait_until};

const UNAUTHENTICATED: &str = "CLIENT_ERROR unauthenticated";
const WRONG: &str = "CLIENT_ERROR authentication failure";
const AUTH_FAILURE: u16 = 0x20;

fn start(limits: &str) -> Proxy {
    let config = with_store(&format!("[limits]\n{limits}\n{}", listener("users = \"users\"")));
    Proxy::with_files(&[("shuntly.toml", &config), ("users", "ann:secret\nbob:two words\n")])
}

fn patient() -> Proxy {
    start("handshake = \"60s\"")
}

fn logged_in(proxy: &Proxy) -> Client {
    let mut client = proxy.client();
    assert_eq!(client.set("login", "ann secret"), "STORED");
    client
}

/// Sends one binary request, and returns the status and body of the answer.
fn binary(client: &mut Client, opcode: u8, extras: usize, key: &str, value: &str) -> (u16, String) {
    let mut packet = vec![0; 24 + extras];
    (packet[0], packet[1], packet[3], packet[4]) = (0x80, opcode, key.len() as u8, extras as u8);
    packet[11] = (extras + key.len() + value.len()) as u8;
    client.send([&packet, key.as_bytes(), value.as_bytes()].concat());
    let header = client.bytes(24);
    let body = client.bytes(u32::from_be_bytes(header[8..12].try_into().unwrap()) as usize);
    (u16::from_be_bytes([header[6], header[7]]), String::from_utf8(body).unwrap())
}

#[test]
fn text_serves_nothing_but_version_before_a_login() {
    let proxy = patient();
    let mut member = logged_in(&proxy);
    assert_eq!(member.set("k", "1"), "STORED");
    assert!(proxy.client().ask("version").starts_with("VERSION 1.6."));
    let classic = "get k,gets k,gat 1 k,touch k -1,delete k,incr k 1,decr k 1,append k 0 0 1\r\n2,add n 0 0 1\r\n2";
    let others = "mg k v,ms k 1\r\n2,md k,ma k,me k,mn,stats,stats settings,flush_all,verbosity 1";
    for command in classic.split(',').chain(others.split(',')) {
        let reply = proxy.client().ask(command);
        assert!([UNAUTHENTICATED, WRONG].contains(&reply.as_str()), "{command}: {reply}");
    }
    member.expect("get k n login\r\n", "VALUE k 0 1\r\n1\r\nEND\r\n");
}

#[test]
fn an_oversized_set_before_a_login_deletes_nothing() {
    let proxy = patient();
    let mut member = logged_in(&proxy);
    assert_eq!(member.set("k", "1"), "STORED");
    for command in ["set k 0 0 2000000\r\n", "ms k 2000000\r\n"] {
        let mut client = proxy.client();
        client.send(command);
        // The proxy may hang up rather than read this.
        let _ = std::io::Write::write_all(
            client.0.get_mut(),
            &[&vec![b'x'; 2_000_000][..], b"\r\nquit\r\n"].concat(),
        );
        until_closed(client.0.get_ref());
        assert_eq!(member.get("k").as_deref(), Some("1"));
    }
}

#[test]
fn text_refuses_wrong_names_and_passwords() {
    let proxy = patient();
    for login in
        ["ann wrong", "eve secret", "bob secret", "ann", "ann ", "", "ann secret ", "ann:secret"]
    {
        let mut client = proxy.client();
        client.send(format!("set login 0 0 {}\r\n{login}\r\nget k\r\nquit\r\n", login.len()));
        let replies = String::from_utf8(until_closed(client.0.get_ref())).unwrap();
        assert!(replies.starts_with(WRONG) && !replies.contains("END"), "{login:?}: {replies}");
    }
    assert_eq!(proxy.metric("shuntly_authentication_failures_total"), 8.0);
    proxy
        .client()
        .expect("set login 0 0 13\r\nbob two words\r\nget login\r\n", "STORED\r\nEND\r\n");
    assert!(!proxy.log().contains("secret"));
}

#[test]
fn the_third_wrong_password_closes_the_connection() {
    let proxy = patient();
    let mut client = proxy.client();
    client.send("set login 0 0 5\r\nann x\r\n".repeat(3) + "set login 0 0 10\r\nann secret\r\n");
    assert_eq!(until_closed(client.0.get_ref()), format!("{WRONG}\r\n").repeat(3).as_bytes());
}

#[test]
fn binary_serves_nothing_but_version_before_a_login() {
    let proxy = patient();
    let mut member = logged_in(&proxy);
    assert_eq!(member.set("k", "1"), "STORED");
    assert!(binary(&mut proxy.client(), 0x0b, 0, "", "").1.starts_with("1.6."));
    assert_eq!(binary(&mut proxy.client(), 0x20, 0, "", ""), (0, "PLAIN".into()));
    for (opcode, extras, key, value) in [
        (0x00, 0, "k", ""),
        (0x0d, 0, "k", ""),
        (0x01, 8, "k", "2"),
        (0x11, 8, "k", "2"),
        (0x04, 0, "k", ""),
        (0x05, 20, "k", ""),
        (0x1d, 4, "k", ""),
        (0x08, 0, "", ""),
        (0x0a, 0, "", ""),
        (0x10, 0, "", ""),
    ] {
        assert_eq!(
            binary(&mut proxy.client(), opcode, extras, key, value).0,
            AUTH_FAILURE,
            "{opcode:#x}"
        );
    }
    assert_eq!(member.get("k").as_deref(), Some("1"));
}

#[test]
fn sasl_refuses_wrong_names_passwords_and_mechanisms() {
    let proxy = patient();
    for (mechanism, login, status) in [
        ("PLAIN", "\0ann\0secret", 0),
        ("PLAIN", "ann\0ann\0secret", 0),
        ("PLAIN", "\0ann\0wrong", AUTH_FAILURE),
        ("PLAIN", "\0eve\0secret", AUTH_FAILURE),
        ("PLAIN", "ann\0eve\0secret", AUTH_FAILURE),
        ("PLAIN", "\0ann\0", AUTH_FAILURE),
        ("PLAIN", "", AUTH_FAILURE),
        ("CRAM-MD5", "\0ann\0secret", AUTH_FAILURE),
    ] {
        assert_eq!(binary(&mut proxy.client(), 0x21, 0, mechanism, login).0, status, "{login:?}");
    }
    run("python3 clients.py python_binary_memcached", &[&proxy.port.to_string(), "ann", "wrong"])
        .failed_with("Auth failure");
}

#[test]
fn a_client_that_does_not_log_in_is_closed_at_the_deadline() {
    let proxy = start("handshake = \"2s\"");
    let mut member = logged_in(&proxy);
    let (silent, mut halfway, mut chatty) = (proxy.client(), proxy.client(), proxy.client());
    halfway.send("set login 0 0 10\r\nann");
    wait_until("asking for the version stops working", || {
        use std::io::{BufRead, Write};
        let _ = chatty.0.get_mut().write_all(b"version\r\n");
        !matches!(chatty.0.read_line(&mut String::new()), Ok(1..))
    });
    assert_eq!(until_closed(silent.0.get_ref()), b"");
    assert_eq!(until_closed(halfway.0.get_ref()), b"");
    assert_eq!(member.set("k", "v"), "STORED");
}

#[test]
fn the_user_file_reloads_unless_it_is_broken() {
    let proxy = patient();
    let mut member = logged_in(&proxy);
    proxy.write("users", "ann:rotated\n");
    wait_until("the new password works", || proxy.client().set("login", "ann rotated") == "STORED");
    assert_eq!(proxy.client().set("login", "ann secret"), WRONG);
    assert_eq!(member.set("k", "v"), "STORED");

    proxy.write("users", "ann=mistyped\n");
    wait_until("the file is refused", || proxy.log().contains("line 1 has no colon"));
    assert_eq!(proxy.client().set("login", "ann rotated"), "STORED");
    assert_eq!(proxy.client().ask("get k"), UNAUTHENTICATED);
    assert!(!proxy.log().contains("mistyped"));
}
