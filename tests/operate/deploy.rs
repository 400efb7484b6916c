//! The files in `deploy/` and `config/`, each judged by the tool that reads it.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use serde::Deserialize;
use serde_json::Value;

use crate::rig::*;
use crate::support::*;

const CHART: &str = "deploy/helm/shuntly";

fn tool(program: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.current_dir(repository("")).args(arguments);
    command
}

fn manifests(yaml: &str) -> Vec<Value> {
    serde_norway::Deserializer::from_str(yaml).map(|it| Value::deserialize(it).unwrap()).collect()
}

/// Checks the config that the manifests hold, if there is one, and returns it.
fn check_config_map(manifests: &[Value]) -> Option<String> {
    let data = manifests.iter().find(|it| it["kind"] == "ConfigMap")?["data"].as_object().unwrap();
    let folder =
        folder(&Vec::from_iter(data.iter().map(|(name, text)| (&**name, text.as_str().unwrap()))));
    succeed(shuntly(&folder, &["check", "shuntly.toml"]).env("POD_NAMESPACE", "default"));
    Some(read(folder.path().join("shuntly.toml")))
}

#[test]
fn every_config_passes_check_without_a_warning() {
    let configs = [files("config", "toml"), files("deploy", "toml")].concat();
    assert!(configs.len() >= 6);
    for config in configs {
        let output = succeed(shuntly("/", &["check"]).arg(config));
        assert!(!output.contains("warning"), "{output}");
    }
    succeed(&mut shuntly(repository("config"), &["test", "routed.toml", "routed.test.lua"]));
}

#[test]
fn the_chart_lints_and_renders_configs_that_pass_check() {
    for (values, workloads) in [
        ("values", &["Deployment", "StatefulSet"][..]),
        ("examples/daemonset", &["DaemonSet", "StatefulSet"]),
        ("examples/elasticache", &["Deployment"]),
        ("examples/restricted", &["Deployment", "StatefulSet"]),
        ("examples/sidecars", &["StatefulSet"]),
    ] {
        let values = format!("--values={CHART}/{values}.yaml");
        succeed(&mut tool("helm", &["lint", "--strict", CHART, &values]));
        let rendered =
            manifests(&succeed(&mut tool("helm", &["template", "cache", CHART, &values])));
        let kinds =
            rendered.iter().filter(|it| it["spec"]["template"].is_object()).map(|it| &it["kind"]);
        assert_eq!(Vec::from_iter(kinds), Vec::from_iter(workloads.iter().copied()));
        assert_eq!(check_config_map(&rendered).is_some(), workloads != ["StatefulSet"]);
    }
    for wrong in ["proxy.kind=Job", "nodes.enabled=false"] {
        assert_eq!(finish(&mut tool("helm", &["template", CHART, "--set", wrong])).0, 1);
    }
}

#[test]
fn the_proxy_and_the_sidecar_look_for_the_charts_headless_service() {
    let rendered =
        manifests(&succeed(&mut tool("helm", &["template", "cache", CHART, "-n", "web"])));
    let service = &rendered.iter().find(|it| it["spec"]["clusterIP"] == "None").unwrap();
    let (port, name) = (&service["spec"]["ports"][0]["name"], &service["metadata"]["name"]);
    let record = format!("dnssrv+_{}._tcp.{}.", port.as_str().unwrap(), name.as_str().unwrap());
    assert_says(&check_config_map(&rendered).unwrap(), &[&format!("{record}web.svc.")]);
    let sidecar = manifests(&read(repository("deploy/kubernetes/sidecar.yaml")));
    assert_says(&check_config_map(&sidecar).unwrap(), &[&record]);
}

fn workload<'a>(manifests: &'a [Value], kind: &str) -> &'a Value {
    &manifests.iter().find(|it| it["kind"] == kind).unwrap()["spec"]
}

#[test]
fn the_charts_nodes_have_the_policy_that_honours_min_ready_seconds() {
    let rendered = manifests(&succeed(&mut tool("helm", &["template", "cache", CHART])));
    let nodes = workload(&rendered, "StatefulSet");
    assert_eq!(nodes["podManagementPolicy"], "OrderedReady");
    assert_eq!(nodes["minReadySeconds"], 30);
}

#[test]
fn the_charts_nodes_keep_their_store_on_a_volume_if_asked() {
    let render = |set| tool("helm", &["template", CHART, "--set", set]);
    let set = "nodes.engine=shuntly,nodes.volume.size=12Gi,nodes.volume.disk=10GiB";
    let rendered = manifests(&succeed(&mut render(set)));
    let spec = workload(&rendered, "StatefulSet");
    let (claim, node) =
        (&spec["volumeClaimTemplates"][0], &spec["template"]["spec"]["containers"][0]);
    assert_eq!(claim["spec"]["resources"]["requests"]["storage"], "12Gi");
    assert_eq!(claim["metadata"]["name"], node["volumeMounts"][0]["name"]);
    let dir = format!("--dir={}/", node["volumeMounts"][0]["mountPath"].as_str().unwrap());
    assert_says(&node["args"].to_string(), &[&dir, "--disk=10GiB"]);
    for wrong in ["nodes.volume.size=12Gi", "nodes.engine=shuntly,nodes.volume.disk=1GiB"] {
        assert_eq!(finish(&mut render(wrong)).0, 1);
    }
}

/// Each rule of the chart's policies, as `TARGET:PORTS < PEERS`, with the chart's Pods by their kind.
fn admitted(flags: &[&str]) -> Vec<String> {
    let rendered = manifests(&succeed(tool("helm", &["template", CHART]).args(flags)));
    let name = |peer: &Value| {
        let labels = &peer["podSelector"]["matchLabels"];
        let is_selected = |it: &&Value| {
            labels.is_object()
                && it["spec"]["template"].is_object()
                && it["spec"]["selector"]["matchLabels"] == *labels
        };
        rendered
            .iter()
            .find(is_selected)
            .map_or(peer.to_string(), |it| it["kind"].as_str().unwrap().into())
    };
    let mut rules = Vec::new();
    for policy in rendered.iter().filter(|it| it["kind"] == "NetworkPolicy").map(|it| &it["spec"]) {
        for rule in policy["ingress"].as_array().into_iter().flatten() {
            let ports =
                rule["ports"].as_array().unwrap().iter().map(|it| format!(":{}", it["port"]));
            let peers = rule["from"].as_array().unwrap().iter().map(name);
            rules.push(format!(
                "{}{} < {}",
                name(policy),
                String::from_iter(ports),
                String::from_iter(peers)
            ));
        }
    }
    rules
}

#[test]
fn the_charts_network_policy_admits_only_who_is_named() {
    let (on, nodes) = ("--set=networkPolicy.enabled=true", "StatefulSet:11211 < Deployment");
    assert_eq!(admitted(&[]), [""; 0]);
    let ports = "--set=networkPolicy.ports[0].port=11212";
    assert_eq!(admitted(&[on, ports]), [r#"Deployment:11211:11212 < {"podSelector":{}}"#, nodes]);
    assert_eq!(admitted(&[on, "--set-json=networkPolicy.clients=[]"]), [nodes]);

    let rules = admitted(&["--values", &format!("{CHART}/examples/restricted.yaml")]);
    assert_eq!(rules.len(), 5);
    assert_says(
        &rules.join("\n"),
        &["Deployment:9150 < StatefulSet", "Deployment:9150 < {\"namespaceS"],
    );

    let (no_proxy, sidecars) =
        ("--set=proxy.enabled=false", r#"--set-json=networkPolicy.sidecars=[{"podSelector":{}}]"#);
    assert_eq!(admitted(&[on, no_proxy, sidecars]), [r#"StatefulSet:11211 < {"podSelector":{}}"#]);
    assert_eq!(finish(&mut tool("helm", &["template", CHART, on, no_proxy])).0, 1);
}

#[test]
fn the_charts_pods_listen_on_both_families_unless_told_otherwise() {
    network::isolated(|_| {
        for (value, has_ipv6) in [("proxy.replicas=1", true), ("listenHost=0.0.0.0", false)] {
            let values = format!("--set=nodes.engine=shuntly,{value}");
            let rendered = manifests(&succeed(&mut tool("helm", &["template", CHART, &values])));
            let toml = check_config_map(&rendered).unwrap();
            let discover = toml.lines().find(|line| line.starts_with("discover")).unwrap();
            let folder = folder(&[("shuntly.toml", &toml.replace(discover, "embedded = {}"))]);
            for kind in ["Deployment", "StatefulSet"] {
                let arguments =
                    &workload(&rendered, kind)["template"]["spec"]["containers"][0]["args"];
                let arguments = arguments.as_array().unwrap().iter();
                let arguments =
                    arguments.map(|it| it.as_str().unwrap().replace("/etc/shuntly/", ""));
                let _pod =
                    Process::spawn(shuntly(&folder, &[]).args(arguments).stderr(Stdio::null()));
                for port in [11211, 9150] {
                    wait_until("it listens on IPv4", || listens(port));
                    assert_eq!(std::net::TcpStream::connect(("::1", port)).is_ok(), has_ipv6);
                }
            }
        }
    });
}

#[test]
fn the_compose_demo_is_valid_and_mounts_files_that_exist() {
    let arguments = ["-f", "deploy/compose/compose.yaml", "config", "--format", "json"];
    let project: Value =
        serde_json::from_str(&succeed(&mut tool("docker-compose", &arguments))).unwrap();
    let services = project["services"].as_object().unwrap();
    let volumes =
        Vec::from_iter(services.values().filter_map(|it| it["volumes"].as_array()).flatten());
    assert!(!volumes.is_empty());
    for volume in volumes {
        assert!(std::fs::exists(volume["source"].as_str().unwrap()).unwrap(), "{volume}");
    }
    succeed(&mut tool("promtool", &["check", "config", "deploy/compose/prometheus.yml"]));
}

#[test]
fn the_units_verify_and_are_hardened() {
    let unit = |name| {
        read(repository("deploy/systemd").join(name)).replace("/usr/local/bin/shuntly", SHUNTLY)
    };
    let names = ["shuntly.service", "shuntly.socket"];
    let folder = folder(&[(names[0], &unit(names[0])), (names[1], &unit(names[1]))]);
    let paths = names.map(|name| folder.path().join(name));
    // An unknown key is only a warning, and other units on the machine may have theirs.
    let output = succeed(tool("systemd-analyze", &["verify"]).args(&paths));
    assert!(!output.contains("shuntly"), "{output}");
    succeed(
        tool("systemd-analyze", &["security", "--offline=true", "--threshold=15"]).arg(&paths[0]),
    );
}

fn alert_rules() -> Vec<Value> {
    let file = &manifests(&read(repository("deploy/prometheus/alerts.yml")))[0];
    file["groups"][0]["rules"].as_array().unwrap().clone()
}

#[test]
fn every_alert_has_a_passing_case() {
    let cases = "deploy/prometheus/alerts.test.yml";
    succeed(&mut tool("promtool", &["test", "rules", cases]));
    for alert in alert_rules().iter().filter_map(|rule| rule["alert"].as_str()) {
        assert_says(&read(repository(cases)), &[&format!("alertname: {alert}\n")]);
    }
}

/// Whether Prometheus answers the query with at least one number.
fn has_data(port: u16, query: &str) -> bool {
    let Ok(mut stream) = std::net::TcpStream::connect(("127.0.0.1", port)) else { return false };
    let query = String::from_iter(form_urlencoded::byte_serialize(query.as_bytes()));
    write!(stream, "GET /api/v1/query?query={query} HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    assert!(!response.contains("\"status\":\"error\""), "{response}");
    let answer: Value =
        serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap_or_default();
    answer["data"]["result"]
        .as_array()
        .is_some_and(|all| all.iter().any(|it| it["value"][1] != "NaN"))
}

#[test]
fn the_dashboard_and_the_alerts_find_data_in_a_real_prometheus() {
    let server = Memcached::start();
    let toml =
        format!("{}[pools.own]\nembedded = {{ dir = 'own', disk = 8 }}\n", pool("main", [&server]));
    let proxy = Proxy::start(
        &toml,
        "return route.prefix({ own = pools.own, no = route.reject() }, pools.main)",
    );
    let target = format!(
        "{{ job_name: shuntly, static_configs: [{{ targets: ['127.0.0.1:{}'] }}] }}",
        proxy.admin
    );
    proxy.write(
        "prometheus.yml",
        &format!(
            "global: {{ scrape_interval: 1s, evaluation_interval: 1s }}\n\
             scrape_configs: [{target}]\nrule_files: [alerts.yml]"
        ),
    );
    // The few requests of this test are too few for the rules to judge a server by.
    let file = read(repository("deploy/prometheus/alerts.yml"));
    let at_any_rate = |rules: &str| rules.replace(" >= 10)", " >= 0)").replace(" >= 1)", " >= 0)");
    proxy.write("alerts.yml", &at_any_rate(&file));
    let port = free_port();
    let mut command =
        tool("prometheus", &["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    command.arg(format!("--web.listen-address=127.0.0.1:{port}")).current_dir(&proxy.folder);
    let _prometheus = Process::spawn(command.stderr(Stdio::null()));

    let dashboard: Value =
        serde_json::from_str(&read(repository("deploy/grafana/dashboard.json"))).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().filter_map(|it| it["targets"].as_array());
    let mut queries =
        Vec::from_iter(targets.flatten().map(|it| it["expr"].as_str().unwrap().to_owned()));
    assert!(queries.len() > 40);
    queries.push("shuntly_build_info{job=~\"$job\"}".into());
    // Without its threshold, an alert's expression has data on a healthy proxy too.
    let rules = alert_rules();
    let expressions = rules.iter().map(|rule| at_any_rate(rule["expr"].as_str().unwrap()));
    queries
        .extend(expressions.map(|it| it.replace(" == ", " >= bool ").replace(" > ", " > bool ")));

    let mut client = proxy.client();
    for query in queries {
        let query = query
            .replace("$job", "shuntly")
            .replace("$instance", ".*")
            .replace("$__rate_interval", "1m");
        wait_until(&format!("{query} has data"), || {
            for key in ["own", "k"] {
                client.set(key, "v");
                assert!(
                    client.get(key).is_some() && client.get(&format!("{key}-missing")).is_none()
                );
            }
            client.ask("get no");
            has_data(port, &query)
        });
    }
}
