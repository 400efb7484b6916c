//! The miss-ratio curve, held to real caches of half and twice the memory.

use crate::json;
use crate::support::{Client, Memcached, Proxy, free_port, wait_until};

const MIB: usize = 1 << 20;
const BATCH: usize = 100;
/// Reads in each quarter of the trace.
const READS: usize = 60_000;

/// Seeded reads with Zipf popularity. Half-way, other keys and another skew take over. The first
/// and third quarters only warm the caches.
fn trace(keys: usize) -> Vec<Vec<usize>> {
    let mut random = fastrand::Rng::with_seed(1);
    let halves = [(0, 0.85), (keys, 0.75)].map(|(first, skew): (usize, f64)| {
        let sums = Vec::from_iter((1..=keys).scan(0.0, |sum, rank| {
            *sum += (rank as f64).powf(-skew);
            Some(*sum)
        }));
        let mut key = || {
            let point = random.f64() * sums[keys - 1];
            first + sums.partition_point(|&sum| sum < point)
        };
        [(); 2].map(|()| Vec::from_iter((0..READS).map(|_| key())))
    });
    halves.into_iter().flatten().collect()
}

struct Cache {
    client: Client,
    /// A connection straight to the memcached that holds the items, if one does.
    server: Option<Client>,
}

/// A thread of memcached keeps the newest items to a fifth of all. Under real traffic it is never
/// far behind, but this trace would outrun it, and the hit ratio would be that of another policy.
fn let_memcached_sort(server: &mut Client) {
    wait_until("memcached has sorted its items", || {
        server.send("stats items\r\n");
        let lines = std::iter::repeat_with(|| server.line()).take_while(|line| line != "END");
        let lines = Vec::from_iter(lines);
        let [all, newest] = [":number ", ":number_hot "].map(|name| -> usize {
            lines.iter().filter_map(|line| line.split_once(name)?.1.parse::<usize>().ok()).sum()
        });
        newest <= all / 5 + BATCH
    });
}

/// Reads as an application does, storing what it misses. Returns the hit ratio.
fn run(Cache { client, server }: &mut Cache, keys: &[usize], size: fn(usize) -> usize) -> f64 {
    let mut hits = 0;
    for batch in keys.chunks(BATCH) {
        server.iter_mut().for_each(let_memcached_sort);
        client.send(String::from_iter(batch.iter().map(|key| format!("mg k{key:06} s\r\n"))));
        let missed = Vec::from_iter(batch.iter().filter(|_| client.line() == "EN"));
        hits += batch.len() - missed.len();
        let set = |&key| format!("ms k{key:06} {} q\r\n{}\r\n", size(key), "v".repeat(size(key)));
        client.send(String::from_iter(missed.into_iter().map(set)) + "mn\r\n");
        // A small memcached that is short of CPU refuses the odd write.
        while client.line() != "MN" {}
    }
    hits as f64 / keys.len() as f64
}

/// Runs the trace on three caches, of half the `memory`, all of it and twice as much. The proxy
/// is in front of the middle one.
fn compare(
    proxy: &Proxy,
    memory: usize,
    [half, mut middle, twice]: [Cache; 3],
    keys: usize,
    size: fn(usize) -> usize,
) {
    let (sizes, mut others) = ([memory / 2, memory * 2], [half, twice]);
    let surplus = |memory| {
        let labels = format!("{{pool=\"main\",memory_bytes=\"{memory}\"");
        let total = |what| proxy.metric(&format!("shuntly_curve_{what}_hits_total{labels}"));
        total("gained") - total("lost")
    };
    for (quarter, keys) in trace(keys).iter().enumerate() {
        let before = sizes.map(surplus);
        let own = run(&mut middle, keys, size);
        for ((memory, before), other) in sizes.into_iter().zip(before).zip(&mut others) {
            let predicted = own + (surplus(memory) - before) / READS as f64;
            let real = run(other, keys, size);
            println!(
                "quarter {quarter}, {memory} bytes: {predicted:.3} for {real:.3}, from {own:.3}"
            );
            if quarter % 2 == 1 {
                assert!((predicted - real).abs() < 0.03, "{predicted} for {real} at {memory}");
                assert!((own - real).abs() > 0.04, "the trace does not tell the sizes apart");
            }
        }
    }
    let status = json(proxy, "/status");
    let points = status["pools"][0]["curve"].as_array().unwrap();
    let [half, twice] = sizes.map(|memory| {
        let point = points.iter().find(|it| it["memory_bytes"] == memory).unwrap();
        let ratio = point["hit_ratio"].as_f64().unwrap();
        let series = format!("shuntly_curve_hit_ratio{{pool=\"main\",memory_bytes=\"{memory}\"");
        assert!((proxy.metric(&series) - ratio).abs() < 1e-6);
        ratio
    });
    assert!(0.4 < half && half + 0.1 < twice && twice < 0.9, "{half} and {twice}");
}

#[test]
fn it_predicts_the_embedded_store() {
    let start = |mib: usize| {
        let store = format!("embedded = {{ memory = {mib}, max_item = '64KiB' }}");
        Proxy::start(&format!("threads = 1\n[pools.main]\n{store}"), "")
    };
    let proxies = [2, 4, 8].map(start);
    let caches = proxies.each_ref().map(|proxy| Cache { client: proxy.client(), server: None });
    compare(&proxies[1], 4 * MIB, caches, 60_000, |key| 200 + key * 7919 % 400);
}

/// The values are of one slab class, since so few pages cannot be shared out evenly.
#[test]
fn it_predicts_memcached() {
    let servers = ["4", "8", "16"].map(|mib| Memcached::on(free_port(), &["-m", mib]));
    let pool = format!("[pools.main]\nservers = ['{}']\ntimeout = '20s'", servers[1].address());
    let proxy = Proxy::start(&pool, "");
    let mut caches =
        servers.each_ref().map(|it| Cache { client: it.client(), server: Some(it.client()) });
    caches[1].client = proxy.client();
    compare(&proxy, 8 * MIB, caches, 60_000, |key| 700 + key % 150);
}

/// A lone get of a large value takes a way of its own, and a rewritten key another.
#[test]
fn items_that_are_only_read_count_at_their_size() {
    let routes =
        "return route.prefix({ a = route.rewrite { pools.main, strip = 'a' } }, pools.main)";
    let proxy = Proxy::start("[pools.main]\nembedded = { memory = 16 }", routes);
    let (mut client, value) = (proxy.client(), "v".repeat(20_000));
    (0..600).for_each(|key| assert_eq!(client.set(&format!("ak{key}"), &value), "STORED"));
    (0..1800).for_each(|key| assert!(client.get(&format!("k{}", key % 600)).is_some()));
    let lost = |mib: usize| {
        let labels = format!("pool=\"main\",memory_bytes=\"{}\"", mib * MIB);
        proxy.metric(&format!("shuntly_curve_lost_hits_total{{{labels}"))
    };
    assert!(lost(2) > 1200.0, "{}", lost(2));
    assert_eq!(lost(32), 0.0);
}
