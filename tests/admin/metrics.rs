//! `/metrics`: its form, its figures and what a reload does to them.

use std::fs::File;
use std::process::Command;

use crate::support::{Memcached, Proxy, addresses, wait_until};
use crate::{EMBEDDED, hammer, two_pools, two_pools_config};

#[track_caller]
fn assert_metrics(proxy: &Proxy, expected: &[(&str, u64)]) {
    let page = proxy.http("/metrics").1;
    for (series, value) in expected {
        let family = Vec::from_iter(
            page.lines().filter(|line| line.starts_with(series.split('{').next().unwrap())),
        );
        assert!(
            family.contains(&format!("{series} {value}").as_str()),
            "no {series} {value} in {family:#?}"
        );
    }
}

/// A page with every family on it, and labels that need escaping.
fn full_page() -> (Proxy, String) {
    let routes = r#"
        local seen = counter("seen")
        local counted = route.select(function() seen:add(); return pools.main end)
        return route.prefix({ ['q"'] = pools.main, ['q\\"'] = pools.main, ['b\\'] = pools.main,
                              ['b\\\\'] = pools.main, ['\255'] = pools.main, ['\254'] = pools.main }, counted)"#;
    let proxy = Proxy::start("[pools.main]\nembedded = { dir = 'store', disk = 8 }\n", routes);
    let mut client = proxy.client();
    client.set("private-key", "v");
    client.send(b"get q\" q\\\" b\\ b\\\\ \xff \xfe\r\n");
    assert_eq!(client.line(), "END");
    let page = proxy.http("/metrics").1;
    (proxy, page)
}

#[test]
fn an_oversized_value_counts_as_an_error_of_its_own_command() {
    let proxy = Proxy::start(EMBEDDED, "");
    let (mut client, value) = (proxy.client(), "v".repeat(2 << 20));
    for line in ["set k 0 0", "add k 0 0", "ms k"] {
        let reply = client.ask(&format!("{line} {}\r\n{value}", value.len()));
        assert_eq!(reply, "SERVER_ERROR object too large for cache");
    }
    assert_metrics(
        &proxy,
        &[
            (r#"shuntly_requests_total{command="set",result="error"}"#, 2),
            (r#"shuntly_requests_total{command="add",result="error"}"#, 1),
            (r#"shuntly_route_requests_total{route="default",result="not_found"}"#, 0),
        ],
    );
    assert_eq!(proxy.metric(r#"shuntly_requests_total{command="delete""#), 0.0);
    assert_eq!([client.stat("cmd_set"), client.stat("delete_misses")], [3, 0]);
}

#[test]
fn promtool_finds_nothing_wrong() {
    let (proxy, page) = full_page();
    proxy.write("page", &page);
    let mut promtool = Command::new("promtool");
    promtool.args(["check", "metrics"]).stdin(File::open(proxy.path("page")).unwrap());
    let output = promtool.output().expect("promtool is installed");
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    // promtool does not notice a repeated series, which makes Prometheus drop samples.
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    let mut series = Vec::from_iter(samples.filter_map(|line| Some(line.rsplit_once(' ')?.0)));
    series.sort_unstable();
    assert_eq!(series.windows(2).find(|pair| pair[0] == pair[1]), None);
    for family in ["shuntly_route_latency_seconds_count", "shuntly_route_requests_total"] {
        assert_eq!(proxy.metric(family), 7.0);
    }
    assert_eq!(page.matches("shuntly_route_latency_seconds_count").count(), 7);
    assert_eq!(proxy.metric("shuntly_script_events_total{name=\"seen\""), 1.0);
    assert!(!page.contains("private-key"));
}

#[test]
fn the_manual_lists_exactly_the_families_served() {
    let (manual, proxy) = (include_str!("../../docs/monitoring.md"), full_page().0);
    // The curve has no hit ratio until it has had some reads.
    (0..2).for_each(|_| hammer(&mut proxy.client(), b"k"));
    let page = proxy.http("/metrics").1;
    let families = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let listed =
        manual.split('`').filter(|it| it.starts_with("shuntly_") || it.starts_with("process_"));
    let (families, listed) = (Vec::from_iter(families), Vec::from_iter(listed));
    let only_in = |these: &[&str], those: &[&str]| {
        Vec::from_iter(these.iter().filter(|it| !those.contains(it)).map(ToString::to_string))
    };
    assert_eq!((only_in(&families, &listed), only_in(&listed, &families)), (vec![], vec![]));
}

#[test]
fn figures_match_the_traffic() {
    let server = Memcached::start();
    let proxy = two_pools(&[&server]);
    let before = server.client().stat("bytes_read");
    let sent = "set a 0 0 1\r\nv\r\nadd a 0 0 1\r\nv\r\nget a b near:a\r\nset near:a 0 0 1\r\nv\r\nincr b 1\r\n";
    let received = "STORED\r\nNOT_STORED\r\nVALUE a 0 1\r\nv\r\nEND\r\nSTORED\r\nNOT_FOUND\r\n";
    let mut client = proxy.client();
    client.expect(sent, received);
    let (server_label, count) =
        (format!("server=\"{}\"", server.address()), |text: &str| text.len() as u64 + 4);
    let written = r#"shuntly_client_bytes_total{direction="sent"}"#;
    wait_until("the last write is counted", || proxy.metric(written) == count(received) as f64);
    assert_metrics(
        &proxy,
        &[
            (r#"shuntly_requests_total{command="get",result="hit"}"#, 1),
            (r#"shuntly_requests_total{command="get",result="miss"}"#, 2),
            (r#"shuntly_requests_total{command="set",result="ok"}"#, 2),
            (r#"shuntly_requests_total{command="add",result="not_stored"}"#, 1),
            (r#"shuntly_requests_total{command="incr",result="not_found"}"#, 1),
            (r#"shuntly_requests_total{command="delete",result="error"}"#, 0),
            (r#"shuntly_route_requests_total{route="near:",result="miss"}"#, 1),
            (r#"shuntly_route_requests_total{route="default",result="hit"}"#, 1),
            (r#"shuntly_route_latency_seconds_bucket{route="default",le="+Inf"}"#, 5),
            (r#"shuntly_pool_requests_total{pool="near",result="ok"}"#, 1),
            (r#"shuntly_pool_latency_seconds_count{pool="main"}"#, 5),
            (&format!("shuntly_server_requests_total{{{server_label}}}"), 5),
            (&format!("shuntly_pool_member{{pool=\"main\",{server_label}}}"), 1),
            (r#"shuntly_client_bytes_total{direction="received"}"#, count(sent)),
            ("shuntly_connections", 1),
            (r#"shuntly_store_items{pool="near"}"#, 1),
            (r#"shuntly_store_limit_bytes{pool="near"}"#, 8 << 20),
        ],
    );
    let to_server = proxy.metric(&format!(
        "shuntly_server_bytes_total{{{server_label},zone=\"east\",direction=\"sent\""
    ));
    assert!(to_server > 0.0 && to_server < (server.client().stat("bytes_read") - before) as f64);
    drop(client);
    wait_until("the connection is counted as closed", || {
        proxy.metric("shuntly_connections") == 0.0
    });
}

#[test]
fn an_outage_shows_as_state_failovers_and_owed_keys() {
    let mut server = Memcached::start();
    let config = format!("{}probe_interval = \"20ms\"\n", two_pools_config(&[&server]));
    let proxy = Proxy::start(&config, "return route.failover { pools.main, pools.near }");
    let address = server.address();
    let of_server =
        |name: &str| proxy.metric(&format!("shuntly_server_{name}{{server=\"{address}\""));
    server.process.kill();
    assert_eq!(proxy.client().set("k", "v"), "STORED");
    wait_until("the server is down", || of_server("up") == 0.0);
    assert_eq!((of_server("owed_keys"), proxy.metric("shuntly_failovers_total")), (1.0, 1.0));
    assert!(of_server("errors_total") >= 1.0 && of_server("missed_writes_total") >= 1.0);
    let _returned = Memcached::on(server.port, &[]);
    wait_until("the server is up and owes nothing", || {
        (of_server("up"), of_server("owed_keys")) == (1.0, 0.0)
    });
    assert_eq!(of_server("state_changes_total"), 2.0);
}

#[test]
fn a_reload_keeps_counts_and_drops_the_series_of_what_it_removes() {
    let (kept, removed) = (Memcached::start(), Memcached::start());
    let proxy = two_pools(&[&kept, &removed]);
    let mut client = proxy.client();
    (0..40).for_each(|n| _ = client.get(&format!("k{n}")));
    client.get("near:k");
    assert_eq!(proxy.http("/explain?key=near:k").0, 200);
    let of_kept = format!("shuntly_server_requests_total{{server=\"{}\"}}", kept.address());
    let before = proxy.metric(&of_kept) as u64;

    proxy.write("shuntly.toml", "threads =");
    wait_until("the config is refused", || proxy.metric("shuntly_config_ok") == 0.0);
    proxy.write(
        "shuntly.toml",
        &format!("threads = 3\n[pools.main]\nservers = {}\n", addresses([&kept])),
    );
    wait_until("the removed series are gone", || {
        let page = proxy.http("/metrics").1;
        page.contains("shuntly_config_ok 1")
            && !page.contains(&removed.address())
            && !page.contains("=\"near")
    });
    assert_metrics(
        &proxy,
        &[
            (&of_kept, before),
            (r#"shuntly_requests_total{command="get",result="miss"}"#, 41),
            (r#"shuntly_route_requests_total{route="default",result="miss"}"#, 40),
            (r#"shuntly_pool_latency_seconds_count{pool="main"}"#, 40),
            ("shuntly_config_generation", 2),
            ("shuntly_config_needs_restart", 1),
            ("shuntly_reloads_total", 1),
            ("shuntly_reload_failures_total", 1),
        ],
    );
}
