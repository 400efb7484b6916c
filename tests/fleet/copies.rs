//! A delete through one proxy, between another's read of an item and its copy of it.

use crate::gate::{Fault, Gate};
use crate::support::{Proxy, wait_until};

fn a_copy_does_not_undo_a_delete(routes: &str) {
    let [target, source] = [(); 2].map(|()| Gate::start());
    let pool = |name, gate: &Gate| {
        format!("[pools.{name}]\nservers = [{:?}]\ntimeout = \"20s\"\n", gate.address)
    };
    let pools = pool("target", &target) + &pool("source", &source);
    let [a, b] = [(); 2].map(|()| Proxy::start(&pools, routes));
    let (mut copier, mut deleter) = (a.client(), b.client());
    for client in [&mut copier, &mut deleter] {
        assert_eq!(client.get("other"), None);
    }
    source.direct().set("kept", "value");
    assert!(copier.get("kept").is_some());
    // Its check comes before that of `k`, and must not take this for a delete.
    assert_eq!(copier.ask("touch kept 1000"), "TOUCHED");

    source.direct().set("k", "doomed");
    target.fail_for(&a, Fault::Holding("doomed"));
    copier.send("get k\r\n");
    wait_until("the copy is on its way", || target.sent().contains("doomed"));
    deleter.ask("delete k");
    assert_eq!(source.direct().get("k"), None);
    let stored = target.direct().stat("total_items");
    target.heal();
    wait_until("the copy has landed", || target.direct().stat("total_items") > stored);
    wait_until("the copy is taken back", || target.direct().get("k").is_none());
    assert_eq!(deleter.get("k"), None);
    assert_eq!(target.direct().get("kept").as_deref(), Some("value"));
}

#[test]
fn a_repair_does_not_undo_a_delete() {
    a_copy_does_not_undo_a_delete(
        "return route.replicate { pools.target, pools.source, repair = true }",
    );
}

#[test]
fn a_warm_up_does_not_undo_a_delete() {
    a_copy_does_not_undo_a_delete("return route.warm { pools.target, from = pools.source }");
}
