//! What sharing costs while nothing fails.

use std::time::Duration;

use crate::gate::{Fault, Gate};
use crate::rig::{BOARD, PROMISED, Rig, Shape, key};
use crate::support::wait_until;

/// Longer than a pause, and than the reading that follows the last request.
const REST: Duration = Duration::from_millis(800);

/// Returns once the servers have been sent nothing for a while.
fn await_silence(rig: &Rig, span: Duration) {
    wait_until("the proxy is silent", || {
        rig.gates.iter().for_each(Gate::forget_sent);
        std::thread::sleep(span);
        rig.gates.iter().all(|it| it.sent().is_empty())
    });
}

#[test]
fn an_idle_proxy_sends_nothing_even_after_an_outage() {
    let (rig, a) = Rig::filled(Shape::Both, "");
    rig.victim().fail(Fault::Cut);
    rig.write_in_outage(&a);
    rig.victim().heal();
    rig.settle(&a);
    wait_until("it has seen the notice closed", || a.metric("shuntly_fleet_open_notices") == 0.0);
    await_silence(&rig, REST);
    // Longer than its slowest beat, that for open notices.
    await_silence(&rig, 6 * PROMISED);
}

#[test]
fn polls_are_neither_hits_nor_misses() {
    let (rig, a) = Rig::filled(Shape::Replicas, "");
    let total = |name| rig.gates.iter().map(|it| it.direct().stat(name)).sum::<u64>();
    // One witness has a board, and the others have none.
    rig.victim().direct().set(BOARD, "shuntly board 1\n");
    let before = ["get_hits", "get_misses"].map(total);
    rig.gates.iter().for_each(Gate::forget_sent);
    let mut client = a.client();
    wait_until("each witness has been polled thrice", || {
        assert_eq!(client.set(&key(0), "v"), "STORED");
        rig.gates[..3].iter().all(|it| it.sent().matches(BOARD).count() >= 3)
    });
    assert_eq!(["get_hits", "get_misses"].map(total), before);
}

#[test]
fn a_get_after_a_pause_leaves_beside_the_reading() {
    let (rig, a) = Rig::filled(Shape::Plain, "");
    let (mut client, key) = (a.client(), key(rig.exposed().next().unwrap()));
    let times_asked = || rig.victim().sent().matches(&key).count();
    // On a busy machine a witness may answer too late to count, and then the get is sent again.
    let is_sent_once = |_| {
        assert!(client.get(&key).is_some());
        await_silence(&rig, REST);
        rig.gates.iter().for_each(|it| it.fail(Fault::Stalled));
        client.send(format!("get {key}\r\n"));
        wait_until("all have left, and none has been answered", || {
            times_asked() == 1 && rig.gates[..3].iter().all(|it| it.sent().contains(BOARD))
        });
        rig.gates.iter().for_each(Gate::heal);
        assert_eq!(client.values().unwrap().len(), 1);
        times_asked() == 1
    };
    assert!((0..5).any(is_sent_once));
}
