//! On every route, what is in flight stays within twice `buffer_memory`, and its clients wait.

use std::time::{Duration, Instant};

use crate::packet::Packet;
use crate::support::{Client, Memcached, Proxy, Signal, addresses, free_port, wait_until};
use crate::{pool, wait_until_it_rests};

const MIB: usize = 1 << 20;
const BUDGET: usize = 16 * MIB;
const STORE: usize = 8 * MIB;
const CLIENTS: usize = 128;
const LARGE: usize = 500_000;
const MEDIUM: usize = 10_000;
const SMALL: usize = 1000;
const STACK: &str = "route.digest { route.near { route.namespace { route.lease { route.chunk {
    route.failover { pools.main, pools.other }, size = '128KiB', max = '4MiB' }, refresh = '5s' } },
    cache = pools.near } }";

/// What one client sends, and the checks of what it gets.
type Shape = fn(&mut Client, usize);

struct Rig {
    main: Memcached,
    _other: Memcached,
    proxy: Proxy,
}

impl Rig {
    fn start(route: &str, settings: &str) -> Self {
        let [main, other] = [(); 2].map(|()| Memcached::on(free_port(), &["-m", "512"]));
        let (timeout, both) = ("timeout = '60s'", addresses([&main, &other]));
        let toml = [
            format!("buffer_memory = {}\n{settings}", BUDGET / MIB),
            pool(&main.address(), timeout),
            pool(&other.address(), timeout).replace("main", "other"),
            format!("[pools.both]\nservers = {both}\nreplicas = 2\nhedge = '2ms'\n{timeout}"),
            format!("[pools.near]\nembedded = {{ memory = {} }}", STORE / MIB),
        ];
        let proxy = Proxy::start(&toml.join("\n"), &format!("return {route}"));
        let mut client = proxy.client();
        for len in [LARGE, MEDIUM, SMALL] {
            for number in 0..8 {
                assert_eq!(client.set(&key(len, number), vec![b'x'; len]), "STORED");
            }
        }
        Self { main, _other: other, proxy }
    }

    /// `main` is stopped until the proxy takes no more, but not for so long that it refuses.
    fn run(&self, shape: Shape) {
        let clients = Vec::from_iter((0..CLIENTS).map(|_| self.proxy.client()));
        self.main.process.freeze();
        let (began, mut taken) = (Instant::now(), 0.0);
        std::thread::scope(|scope| {
            for (number, mut client) in clients.into_iter().enumerate() {
                scope.spawn(move || shape(&mut client, number));
            }
            wait_until("it takes no more", || {
                std::thread::sleep(Duration::from_millis(100));
                let now = self.proxy.metric("shuntly_client_bytes_total");
                std::mem::replace(&mut taken, now) == now || began.elapsed().as_secs() >= 1
            });
            self.main.process.signal(Signal::CONT);
        });
    }
}

/// The most that it has had resident, less the binary's own pages, which are far more in a debug build.
fn peak(proxy: &Proxy) -> usize {
    (proxy.process.kib("VmHWM") - proxy.process.kib("RssFile")) << 10
}

fn key(len: usize, number: usize) -> String {
    format!("n{}:{len}.{}", number % 2, number % 8)
}

fn get(len: usize, first: usize, count: usize) -> String {
    format!(
        "get{}\r\n",
        String::from_iter((first..first + count).map(|it| format!(" {}", key(len, it))))
    )
}

#[track_caller]
fn expect_values(client: &mut Client, len: usize, count: usize) {
    let values = client.values().unwrap();
    assert_eq!(Vec::from_iter(values.iter().map(|it| it.1.len())), vec![len; count]);
}

/// Large values, each way and in each protocol.
fn large(client: &mut Client, number: usize) {
    let (own, stored, value) = (format!("n0:own{number}"), key(LARGE, number), vec![b'y'; LARGE]);
    let set = [format!("set {own} 0 0 {LARGE}\r\n").as_bytes(), &value, b"\r\n"].concat();
    match number % 8 {
        0 | 6 | 7 => {
            client.send(set.repeat(2));
            assert_eq!([client.line(), client.line()], ["STORED"; 2]);
        }
        1 => {
            client.send(get(LARGE, number, 4));
            expect_values(client, LARGE, 4);
        }
        // The value behind the get must not take the memory that the get needs.
        2 => {
            client.send(get(LARGE, number, 1));
            let mut writer = Client::over(client.0.get_ref().try_clone().unwrap());
            let writing = std::thread::spawn(move || writer.send(set));
            expect_values(client, LARGE, 1);
            assert_eq!((client.line(), writing.join().is_ok()), ("STORED".into(), true));
        }
        3 => {
            client.send([format!("ms {own} {LARGE}\r\n").as_bytes(), &value, b"\r\n"].concat());
            assert_eq!(client.line(), "HD");
            assert_eq!(client.ask(&format!("mg {stored} v")), format!("VA {LARGE}"));
            client.bytes(LARGE + 2);
        }
        4 => assert_eq!(Packet::store(1, own, 0, value).ask(client).status, 0),
        _ => assert_eq!(Packet::new(0, stored).ask(client).value.len(), LARGE),
    }
}

/// So many requests that their bookkeeping outweighs their values, and values that are copied.
fn many(client: &mut Client, number: usize) {
    let (len, count) = if number % 4 < 2 { (SMALL, 64) } else { (MEDIUM, 48) };
    if number.is_multiple_of(2) {
        client.send(get(len, number, count));
        return expect_values(client, len, count);
    }
    let value = "y".repeat(len);
    let set = |it| format!("set n1:own{number}.{it} 0 0 {len} noreply\r\n{value}\r\n");
    client.expect(&String::from_iter((0..count).map(set)), "");
}

fn holds(route: &str, threads: usize) {
    let rig = Rig::start(route, &format!("threads = {threads}"));
    let store = if route.contains("pools.near") { STORE } else { 0 };
    let most = (rig.proxy.process.kib("RssAnon") << 10) + 2 * BUDGET + store;
    for (name, shape) in [("large", large as Shape), ("many", many)] {
        rig.run(shape);
        assert!(peak(&rig.proxy) <= most, "{name}: {} of {most}", peak(&rig.proxy));
    }
    assert_eq!(rig.proxy.metric("shuntly_requests_total{command=\"set\",result=\"error\""), 0.0);
    wait_until("all is given back", || rig.proxy.metric("shuntly_buffer_bytes") < MIB as f64);
}

macro_rules! routes {
    ($($name:ident: $route:expr, $threads:expr;)*) => {$(
        #[test]
        fn $name() {
            holds($route, $threads);
        }
    )*};
}

routes! {
    a_pool: "pools.main", 1;
    a_pool_on_four_workers: "pools.main", 4;
    hedged_replicas: "pools.both", 2;
    replicate: "route.replicate { pools.main, pools.other, repair = true }", 1;
    broadcast: "route.broadcast { pools.other, pools.main }", 1;
    shadow: "route.shadow { pools.other, pools.main, percent = 100 }", 1;
    warm: "route.warm { pools.other, from = pools.main }", 1;
    lease: "route.lease { pools.main }", 1;
    near: "route.near { pools.main, cache = pools.near }", 2;
    namespace: "route.namespace { pools.main }", 1;
    chunk: "route.chunk { pools.main, size = '128KiB', max = '4MiB' }", 1;
    custom: "route.custom(function(req) return pools.main:send(req) end)", 1;
    the_recommended_stack: STACK, 2;
}

#[test]
fn calls_to_an_embedded_pool_are_held_to_it_too() {
    let rig =
        Rig::start("route.custom(function(req) return pools.near:send(req) end)", "threads = 1");
    let most = (rig.proxy.process.kib("RssAnon") << 10) + 2 * BUDGET;
    rig.run(|client, number| {
        client.send(get(LARGE, number, 6));
        expect_values(client, LARGE, 6);
    });
    assert!(peak(&rig.proxy) <= most, "{} of {most}", peak(&rig.proxy));
}

#[test]
fn a_function_that_fans_out_is_held_to_it_too() {
    let route = "route.custom(function(req)
        local all = {}
        for number = 1, req.class == 'read' and 200 or 1 do all[number] = pools.main end
        return route.all(all, req)[1] end)";
    let rig = Rig::start(route, "threads = 1\nlimits = { lua_time = '10s' }");
    let most = (rig.proxy.process.kib("RssAnon") << 10) + 2 * BUDGET;
    rig.run(|client, _| client.expect("get a b\r\n", "END\r\n"));
    assert!(peak(&rig.proxy) <= most, "{} of {most}", peak(&rig.proxy));
}

#[test]
fn a_value_without_room_is_no_miss() {
    let routes = [
        "route.failover { pools.main, pools.other }",
        "route.warm { pools.other, from = pools.main }",
        "route.custom(function(req) return pools.main:send(req).ok and req:ok() or req:miss() end)",
    ];
    let (main, other) = (Memcached::on(free_port(), &["-I", "16m"]), Memcached::start());
    assert_eq!(main.client().set("k", vec![b'x'; 7 * MIB]), "STORED");
    let pools = [pool(&main.address(), ""), pool(&other.address(), "").replace("main", "other")];
    for route in routes {
        // The function has the route called, and not merely planned.
        let lua = format!("local it = {route} return route.custom(function() return it end)");
        let proxy = Proxy::start(&format!("buffer_memory = 8\n{}", pools.join("\n")), &lua);
        assert_eq!(proxy.client().ask("get k"), "SERVER_ERROR out of buffer memory", "{route}");
        assert_eq!(proxy.metric("shuntly_failovers_total"), 0.0);
    }
}

#[test]
fn a_client_that_never_reads_holds_no_more_than_client_bytes() {
    for route in
        ["pools.main", STACK, "route.custom(function(req) return pools.main:send(req) end)"]
    {
        let rig = Rig::start(route, "threads = 1");
        for (len, count) in [(LARGE, 100), (MEDIUM, 2000), (SMALL, 12_000)] {
            let held = || rig.proxy.metric("shuntly_buffer_bytes") as usize;
            wait_until("nothing is held", || held() < MIB);
            let mut client = rig.proxy.client();
            client.send(get(len, 0, count));
            wait_until("replies pile up", || held() > 2 * MIB);
            wait_until_it_rests(&rig.proxy);
            wait_until("it is within its share", || held() <= 4 * MIB);
            expect_values(&mut client, len, count);
        }
    }
}

/// The sum of products that `docs/limits.md` gives, with one term on a line.
fn formula(names: &[(&str, usize)]) -> usize {
    let section = include_str!("../../docs/limits.md").split("## A container's memory").nth(1);
    let block = section.unwrap().split("```").nth(1).unwrap();
    let units = [("MiB", MIB), ("KiB", 1024), ("bytes", 1)];
    let word = |word: &str| {
        let known = names.iter().chain(&units).find(|it| it.0 == word);
        known.map_or_else(|| word.parse().expect(word), |it| it.1)
    };
    let term = |line: &str| {
        line.split_whitespace().filter(|it| !["+", "×"].contains(it)).map(word).product::<usize>()
    };
    block.lines().skip(1).map(term).sum()
}

#[test]
fn the_manuals_formula_holds_with_every_term_in_use() {
    let (connections, missed_writes) = (800, 20_000);
    let route = format!(
        "route.prefix({{ lost = pools.lost }}, route.custom((function(stack) return function(req)
            local copy = req.value
            return stack:send(req), copy end end)({STACK})))"
    );
    let lost = format!("servers = ['127.0.0.1:{}'], missed_writes = {missed_writes}", free_port());
    let limits = "limits = { lua_memory = 12, lua_time = '10s' }";
    let rig = Rig::start(&route, &format!("threads = 1\n{limits}\npools.lost = {{ {lost} }}"));
    let _idle = Vec::from_iter((CLIENTS..connections).map(|_| rig.proxy.client()));
    crate::growth::miss_writes(&rig.proxy, "lost", 0..missed_writes);
    rig.run(large);
    rig.run(many);
    let most = formula(&[
        ("buffer_memory", BUDGET),
        ("stores", 2 * STORE),
        ("threads", 1),
        ("lua_memory", 12 * MIB),
        ("connections", connections),
        ("servers_down", 1),
        ("missed_writes", missed_writes),
    ]);
    // The release binary's own pages, for which `two_workers_at_rest_take_little` answers.
    let taken = peak(&rig.proxy) + 8 * MIB;
    assert!(taken <= most, "{taken} of {most}");
}
