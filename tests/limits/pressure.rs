//! What happens to values, and to the commands behind them, when there is no room.

use std::io::Write;

use crate::support::{Client, Memcached, Proxy, Signal, addresses, free_port, wait_until};
use crate::{fake, in_front_of, pool, start};

pub const SMALL_BUDGET: &str = "buffer_memory = '8MiB'";
const BUDGET: f64 = (8 << 20) as f64;
const NO_MEMORY: &str = "SERVER_ERROR out of buffer memory";

/// Stores `count` values, and returns a get of them all.
pub fn wide_get(server: &Memcached, count: usize, len: usize) -> String {
    let (mut client, keys) = (server.client(), (0..count).map(|number| format!(" v{number}")));
    keys.clone().for_each(|key| assert_eq!(client.set(key.trim(), vec![b'x'; len]), "STORED"));
    format!("get{}\r\n", String::from_iter(keys))
}

/// Clients whose bytes all arrive in one turn of the proxy.
pub fn crowd(proxy: &Proxy, count: usize, bytes: &[u8]) -> Vec<Client> {
    let mut clients = Vec::from_iter((0..count).map(|_| proxy.client()));
    clients.iter_mut().for_each(|client| client.expect("", ""));
    proxy.process.freeze();
    clients.iter_mut().for_each(|client| client.send(bytes));
    proxy.process.signal(Signal::CONT);
    clients
}

#[test]
fn a_value_that_can_never_fit_is_refused_without_a_second_read() {
    let server = Memcached::on(free_port(), &["-I", "16m"]);
    let (get, proxy) = (wide_get(&server, 1, 7 << 20), in_front_of(&server, SMALL_BUDGET));
    assert_eq!(proxy.client().ask(get.trim()), NO_MEMORY);
    assert_eq!(server.client().stat("get_hits"), 1);
}

#[test]
fn a_value_that_would_crowd_itself_out_is_not_read_over_and_over() {
    let (main, slow) = (Memcached::on(free_port(), &["-I", "16m"]), Memcached::start());
    let pools = [
        pool(&slow.address(), "timeout = '60s'").replace("main", "slow"),
        pool(&main.address(), ""),
    ];
    let routes = "return route.prefix({ slow = pools.slow }, pools.main)";
    let proxy = start(&format!("{SMALL_BUDGET}\n{}", pools.join("\n")), routes);
    slow.process.freeze();
    let mut waiting = [(); 4].map(|()| proxy.client());
    for client in &mut waiting {
        client.send(format!("set slow 0 0 1000000\r\n{}\r\n", "x".repeat(1_000_000)));
    }
    wait_until("they are held", || proxy.metric("shuntly_buffer_bytes") > 4e6);
    // Around the size that fits as it is, but not once its block has been rounded up.
    let sizes = [1_050_000, 1_320_000, 1_580_000, 1_840_000];
    for len in sizes {
        let (get, mut client) = (wide_get(&main, 1, len), proxy.client());
        client.send(get);
        assert!(
            client.values().map_or_else(|error| error == NO_MEMORY, |hits| hits[0].1.len() == len)
        );
    }
    assert!(main.client().stat("get_hits") <= 3 * sizes.len() as u64);
}

#[test]
fn a_small_chunked_value_is_read_once_while_memory_is_short() {
    let (main, slow) = (Memcached::start(), Memcached::start());
    let pools = [
        pool(&slow.address(), "timeout = '60s'").replace("main", "slow"),
        pool(&main.address(), "timeout = '20s'"),
    ];
    let routes = "return route.prefix({ slow = pools.slow }, route.chunk { pools.main, size = '1KiB', max = '1MiB' })";
    let proxy = start(&format!("{SMALL_BUDGET}\n{}", pools.join("\n")), routes);
    let (mut client, value) = (proxy.client(), "x".repeat(15_000));
    assert_eq!(client.set("k", &value), "STORED");
    slow.process.freeze();
    let mut waiting = Vec::new();
    wait_until("memory is short", || {
        let mut clients = [(); 10].map(|()| proxy.client());
        clients.iter_mut().for_each(|it| it.send(format!("set slow 0 0 15000\r\n{value}\r\n")));
        waiting.push(clients);
        proxy.metric("shuntly_buffer_bytes") > 0.9 * BUDGET
    });
    assert_eq!(client.get("k"), Some(value));
    assert_eq!(proxy.metric("shuntly_refetches_total"), 0.0);
}

#[test]
fn a_burst_of_wide_gets_leaves_the_budget_free_while_traffic_goes_on() {
    let server = Memcached::start();
    let proxy = in_front_of(&server, "buffer_memory = '32MiB'");
    let (mut other, get) = (proxy.client(), format!("get{}\r\n", " key".repeat(256)));
    let mut clients = crowd(&proxy, 100, get.as_bytes());
    for _ in 0..2 {
        clients.iter_mut().for_each(|client| assert_eq!(client.values(), Ok(Vec::new())));
        server.process.freeze();
        clients.iter_mut().for_each(|client| client.send(&get));
        wait_until("all are in flight", || proxy.metric("shuntly_buffer_bytes") > 7e6);
        server.process.signal(Signal::CONT);
    }
    wait_until("it is given back", || {
        other.get("key").is_none() && proxy.metric("shuntly_buffer_bytes") < 2e6
    });
}

#[test]
fn many_half_sent_values_take_little_past_the_budget() {
    const CLIENTS: usize = 200;
    let proxy = start(&format!("{SMALL_BUDGET}\n{}", crate::EMBEDDED), "");
    let half = [b"set k 0 0 1000000\r\n", &[b'x'; 30_000][..]].concat();
    let _clients = crowd(&proxy, CLIENTS, &half);
    let mut most = 0f64;
    wait_until("one is closed", || {
        most = most.max(proxy.metric("shuntly_buffer_bytes"));
        proxy.metric("shuntly_evicted_connections_total") > 0.0
    });
    assert!(most > BUDGET / 2.0 && most < BUDGET + (CLIENTS << 14) as f64, "{most}");
}

#[test]
fn a_failed_write_does_not_take_a_later_one_with_it() {
    let address = fake(|line, stream| match line {
        "first" => stream.write_all(b"SERVER_ERROR out of memory storing object\r\n"),
        "second" => stream.write_all(b"STORED\r\n"),
        _ => Ok(()),
    });
    let proxy = start(&pool(&address, ""), "");
    proxy.client().expect(
        "set k 0 0 5\r\nfirst\r\nset k 0 0 6\r\nsecond\r\n",
        "SERVER_ERROR out of memory storing object\r\nSTORED\r\n",
    );
    assert_eq!(proxy.metric("shuntly_server_missed_writes_total"), 0.0);
    assert!(proxy.client().set("k", "first").starts_with("SERVER_ERROR"));
    assert_eq!(proxy.metric("shuntly_server_missed_writes_total"), 1.0);
}

#[test]
fn a_function_that_counts_is_not_run_again_for_a_second_read() {
    let server = Memcached::start();
    let get = wide_get(&server, 20, 50_000);
    let routes = "return route.custom(function(req)
        pools.main:send(req:with { command = 'incr', key = 'count', delta = 1 })
        return pools.main:send(req) end)";
    let config = format!("limits = {{ client_bytes = '64KiB' }}\n{}", pool(&server.address(), ""));
    let proxy = start(&config, routes);
    assert_eq!(server.client().set("count", "10"), "STORED");
    let mut client = proxy.client();
    client.send(get);
    assert_eq!(client.values().unwrap().len(), 20);
    assert_eq!(server.client().get("count").unwrap(), "30");
}

#[test]
fn a_function_that_deletes_what_it_has_read_loses_no_value() {
    let server = Memcached::start();
    let get = wide_get(&server, 20, 50_000);
    let routes = "return route.custom(function(req)
        local reply = pools.main:send(req)
        pools.main:send(req:with { command = 'delete' })
        return reply end)";
    let config = format!("limits = {{ client_bytes = '64KiB' }}\n{}", pool(&server.address(), ""));
    let proxy = start(&config, routes);
    let mut client = proxy.client();
    client.send(get);
    assert_eq!(client.values().unwrap().len(), 20);
}

#[test]
fn a_second_read_takes_no_token() {
    let server = Memcached::start();
    let get = wide_get(&server, 20, 50_000);
    let config = format!("limits = {{ client_bytes = '64KiB' }}\n{}", pool(&server.address(), ""));
    let proxy = start(&config, "return route.limit { pools.main, per_second = 0.001, burst = 20 }");
    let mut client = proxy.client();
    client.send(get);
    assert_eq!(client.values().unwrap().len(), 20);
    assert!(proxy.metric("shuntly_refetches_total") > 0.0);
}

#[test]
fn replicated_writes_wait_for_a_full_queue_and_keep_their_order() {
    let servers = [Memcached::start(), Memcached::start()];
    // A hedged write would not wait for the slower copy.
    let settings = "replicas = 2\nrefill = false\nhedge = 'off'\nmax_requests = 4\ntimeout = '20s'";
    let proxy = start(&format!("[pools.main]\nservers = {}\n{settings}", addresses(&servers)), "");
    // Each key comes again further back than a short pipeline would reach.
    let sets = (0..1000).map(|number| format!("set k{} 0 0 3\r\n{number:03}\r\n", number % 100));
    proxy.client().expect(&String::from_iter(sets), &"STORED\r\n".repeat(1000));
    for server in &servers {
        let mut client = server.client();
        assert_eq!(client.stat("cmd_set"), 1000);
        (0..100).for_each(|key| {
            assert_eq!(client.get(&format!("k{key}")), Some((900 + key).to_string()))
        });
    }
}

#[test]
fn a_read_far_behind_a_slow_write_on_its_key_waits_for_it() {
    let (main, slow) = (Memcached::start(), Memcached::start());
    let pools = [
        pool(&slow.address(), "timeout = '20s'").replace("main", "slow"),
        pool(&main.address(), ""),
    ];
    let routes = "return route.command({ set = route.custom(function(req)
        pools.slow:send(req) return pools.main end) }, pools.main)";
    let proxy = start(&pools.join("\n"), routes);
    let mut client = proxy.client();
    slow.process.freeze();
    let others = String::from_iter((0..50).map(|number| format!("get other{number}\r\n")));
    client.send(format!("set k 0 0 1\r\n1\r\n{others}get k\r\n"));
    wait_until("the others have gone ahead", || main.client().stat("cmd_get") >= 50);
    slow.process.signal(Signal::CONT);
    client.expect("", &format!("STORED\r\n{}VALUE k 0 1\r\n1\r\nEND\r\n", "END\r\n".repeat(50)));
}
