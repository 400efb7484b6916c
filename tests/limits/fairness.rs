//! Heavy work leaves room for a bystander. `benches/stress.py` has the times.

use std::io::Read;
use std::time::Duration;

use crate::pressure::{SMALL_BUDGET, crowd, wide_get};
use crate::support::{Memcached, Signal, wait_until};
use crate::{EMBEDDED, in_front_of, pool, start};

#[test]
fn a_bystander_is_served_between_the_keys_of_a_looping_function() {
    for kind in ["select", "custom"] {
        let function = "function(req) while req.key == 'loop' do end return pools.main end";
        let proxy = start(EMBEDDED, &format!("return route.{kind}({function})"));
        let (mut bystander, mut looping) = (proxy.client(), proxy.client());
        looping.send(format!("get{}\r\n", " loop".repeat(64)));
        wait_until("it has begun", || proxy.metric("shuntly_lua_errors_total") > 0.0);
        assert_eq!(bystander.set("k", "1"), "STORED");
        assert!(proxy.metric("shuntly_lua_errors_total") < 64.0, "{kind}");
    }
}

#[test]
fn more_calls_than_lua_has_memory_for_wait_and_do_not_fail() {
    let server = Memcached::start();
    let config =
        format!("limits = {{ lua_memory = 1 }}\n{}", pool(&server.address(), "timeout = '60s'"));
    let proxy =
        start(&config, "return route.custom(function(req) return pools.main:send(req) end)");
    assert_eq!(proxy.client().get("k"), None);
    server.process.freeze();
    let mut clients = crowd(&proxy, 40, format!("get{}\r\n", " k".repeat(64)).as_bytes());
    crate::wait_until_it_rests(&proxy);
    server.process.signal(Signal::CONT);
    clients.iter_mut().for_each(|client| assert_eq!(client.values(), Ok(Vec::new())));
    assert_eq!(proxy.metric("shuntly_lua_errors_total"), 0.0);
}

#[test]
fn a_worker_serves_while_it_loads_a_script() {
    let proxy = start(&format!("limits = {{ lua_time = '60s' }}\n{EMBEDDED}"), "return pools.main");
    let slow = "log.info('begun') for _ = 1, 5e7 do end log.info('ended') return pools.main";
    proxy.write("routes.lua", slow);
    // The first load is the control thread's.
    let progress = || (proxy.log().matches("begun").count(), proxy.log().matches("ended").count());
    let (mut client, mut served) = (proxy.client(), 0);
    wait_until("the worker has loaded it", || {
        let before = progress();
        assert_eq!(client.get("k"), None);
        served += usize::from(before == (2, 1) && progress() == before);
        before.1 == 2 || served == 3
    });
    assert_eq!(served, 3);
}

#[test]
fn a_slow_reader_is_not_taken_for_a_stalled_one() {
    let server = Memcached::start();
    let (get, proxy) = (wide_get(&server, 30, 1_000_000), in_front_of(&server, SMALL_BUDGET));
    let mut clients = crowd(&proxy, 4, get.as_bytes());
    clients.iter().for_each(|client| client.0.get_ref().set_nonblocking(true).unwrap());
    for _ in 0..60 {
        // The readers' pace, at which the kernel reports room to write every few seconds.
        std::thread::sleep(Duration::from_millis(50));
        clients.iter_mut().for_each(|client| _ = client.0.get_mut().read(&mut [0; 20_000]));
    }
    assert_eq!(proxy.metric("shuntly_evicted_connections_total"), 0.0);
    wait_until("they stall", || proxy.metric("shuntly_evicted_connections_total") > 0.0);
}
