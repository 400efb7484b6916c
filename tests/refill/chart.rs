//! The Helm chart's cache nodes wait for their refill.

use std::process::Command;

use serde::Deserialize;
use serde_json::Value;

use crate::rig::*;
use crate::support::{Process, wait_until};

const REPLICAS: &str = "proxy.pool=replicas = 2";

fn render(set: &str) -> Vec<Value> {
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/shuntly");
    let helm = Command::new("helm").args(["template", "cache", chart, "--set", set]).output();
    let yaml = helm.expect("cannot run helm; scripts/test installs it").stdout;
    let documents = serde_norway::Deserializer::from_slice(&yaml);
    documents.map(|it| Value::deserialize(it).unwrap()).collect()
}

fn probe(manifests: &[Value]) -> &Value {
    let nodes = manifests.iter().find(|it| it["kind"] == "StatefulSet").unwrap();
    &nodes["spec"]["template"]["spec"]["containers"][0]["startupProbe"]
}

#[test]
fn a_node_has_started_once_it_is_refilled_or_has_waited_long_enough() {
    let mut servers = servers::<2>();
    let [proxy] = start(&servers, &format!("replicas = 2\n{SLOWLY}"));
    store(&proxy, 300);
    let run = |set: &str| {
        let manifests = render(set);
        let service = |name: &str| {
            let is_it = |it: &&Value| it["kind"] == "Service" && it["metadata"]["name"] == name;
            &manifests.iter().find(is_it).unwrap()["spec"]
        };
        assert_eq!(service("cache-shuntly-nodes")["publishNotReadyAddresses"], true);
        assert_eq!(service("cache-shuntly-admin")["ports"][0]["port"], 9150);
        let words = probe(&manifests)["exec"]["command"].as_array().unwrap().iter();
        let here = format!("127.0.0.1:{}", proxy.admin);
        let words = words.map(|it| it.as_str().unwrap().replace("cache-shuntly-admin:9150", &here));
        let words = Vec::from_iter(words);
        assert!(words[3].starts_with(&format!("http://{here}/")));
        let mut command = Command::new(&words[0]);
        let mut probe = Process::spawn(command.args(&words[1..]).env("no_proxy", "127.0.0.1"));
        wait_until("the probe has ended", || probe.0.try_wait().unwrap().is_some());
        assert!(probe.0.wait().unwrap().success());
    };
    servers[0].process.kill();
    run(&format!("{REPLICAS},nodes.refillSeconds=1"));
    servers[0].restart();
    run(REPLICAS);
    assert_eq!(copies(&servers, 300), 600);
}

#[test]
fn nodes_do_not_wait_where_they_cannot() {
    for set in
        ["proxy.pool=", "nodes.refillSeconds=0", "nodes.engine=shuntly", "proxy.enabled=false"]
    {
        let manifests = render(&format!("{REPLICAS},{set}"));
        assert!(probe(&manifests).is_null(), "{set}");
        assert!(manifests.iter().all(|it| it["spec"]["publishNotReadyAddresses"].is_null()));
    }
}
