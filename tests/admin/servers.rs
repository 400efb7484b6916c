//! The figures of each server, by which one that stands out is found.

use std::time::Duration;

use serde_json::Value;

use crate::json;
use crate::support::relay::{Fault, Relay};
use crate::support::{Memcached, Proxy, free_port, wait_until};

/// Keys that start with `odd` go to that server, and others to the usual one.
fn proxy(odd: &str, usual: &Memcached) -> Proxy {
    let pool =
        |name, address: &str| format!("[pools.{name}]\nservers = ['{address}']\ntimeout = '20s'\n");
    let pools = pool("odd", odd) + &pool("usual", &usual.address());
    Proxy::start(&pools, "return route.prefix({ odd = pools.odd }, pools.usual)")
}

fn status(proxy: &Proxy, pool: &str) -> Value {
    let status = json(proxy, "/status");
    status["pools"].as_array().unwrap().iter().find(|it| it["name"] == pool).unwrap()["servers"][0]
        .clone()
}

#[test]
fn hits_misses_and_latency_are_each_servers_own() {
    let (mut odd, usual) = (Relay::start(), Memcached::start());
    let proxy = proxy(&odd.address(), &usual);
    let mut client = proxy.client();
    client.set("odd", "v");
    client.expect("get a b\r\ndelete a\r\n", "END\r\nNOT_FOUND\r\n");
    odd.inject(Fault::Mute);
    client.send("get odd odd1 odd2 odd3\r\n");
    wait_until("the get has left", || odd.times_sent("odd3") == 1);
    std::thread::sleep(Duration::from_millis(110));
    odd.inject(Fault::None);
    assert_eq!(client.values().unwrap().len(), 1);

    let of_odd = |name: &str, more: &str| {
        proxy.metric(&format!("shuntly_server_{name}{{server=\"{}\"{more}", odd.address()))
    };
    wait_until("all are timed", || of_odd("latency_seconds_count", "") == 5.0);
    assert_eq!([of_odd("hits_total", ""), of_odd("misses_total", "")], [1.0, 3.0]);
    assert!(of_odd("latency_seconds_bucket", ",le=\"0.1\"") <= 1.0);
    assert!(of_odd("latency_seconds_sum", "") >= 0.44);
    wait_until("the survey has them", || {
        let recent = &status(&proxy, "odd")["recent"];
        recent["hit_ratio"] == 0.25 && recent["p50_seconds"].as_f64() > Some(0.1)
    });
    let usual = status(&proxy, "usual");
    assert_eq!([&usual["hits"], &usual["misses"], &usual["errors"]], [0, 2, 0]);
}

#[test]
fn a_server_that_refuses_writes_has_errors() {
    let full = Memcached::on(free_port(), &["-m", "2", "-M"]);
    let usual = Memcached::start();
    let proxy = proxy(&full.address(), &usual);
    let mut client = proxy.client();
    let replies = (0..40).map(|it| client.set(&format!("odd{it}"), vec![0; 200_000]));
    let refused = replies.filter(|it| it.starts_with("SERVER_ERROR out of memory")).count();
    assert!(refused > 10);
    assert!(client.set("large", vec![0; 1 << 20]).contains("too large"));
    let odd = status(&proxy, "odd");
    assert_eq!([&odd["errors"], &odd["error_replies"]], [refused; 2]);
    assert!(odd["up"] == true && status(&proxy, "usual")["errors"] == 0);
    assert_eq!(proxy.metric("shuntly_server_error_replies_total"), refused as f64);
    assert_eq!(proxy.metric("shuntly_server_errors_total"), 0.0);
    wait_until("the survey has them", || {
        status(&proxy, "odd")["recent"]["error_replies_per_second"].as_f64() > Some(0.0)
    });
}
