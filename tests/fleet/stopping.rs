//! A proxy ends with writes that are owed, or still in flight.

use crate::gate::Fault;
use crate::rig::{KEYS, Rig, Shape, key, segments};
use crate::support::{Client, Proxy, Signal, wait_until};

fn stop(mut proxy: Proxy, signal: Signal) {
    proxy.process.signal(signal);
    wait_until("it has ended", || proxy.process.0.try_wait().unwrap().is_some());
}

#[test]
fn owed_writes_outlive_their_proxy() {
    for signal in [Signal::KILL, Signal::TERM] {
        let (rig, a) = Rig::filled(Shape::Both, "");
        rig.victim().fail(Fault::Cut);
        rig.write_in_outage(&a);
        assert!(a.metric("shuntly_server_owed_keys") > 0.0);
        stop(a, signal);
        rig.victim().heal();
        rig.assert_fresh(&rig.proxy());
    }
}

/// Overwrites some keys while the victim is stalled, and waits until the witnesses list them all.
fn stall_writes(rig: &Rig, proxy: &Proxy) -> (Vec<String>, Vec<Client>) {
    rig.victim().fail(Fault::Stalled);
    let keys = Vec::from_iter(rig.exposed().filter(|it| *it >= KEYS / 2).take(20).map(key));
    let clients = Vec::from_iter(keys.iter().map(|key| {
        let mut client = proxy.client();
        client.send(format!("set {key} 0 0 3\r\nnew\r\n"));
        client
    }));
    wait_until("the writes are posted", || {
        let mut posted = rig.gates[1..3].iter().map(segments);
        let lists = |it: &[(_, String)], key: &String| it.iter().any(|it| it.1.contains(key));
        posted.all(|it| keys.iter().all(|key| lists(&it, key)))
    });
    (keys, clients)
}

fn end_with_writes_in_flight(signal: Signal) {
    let (rig, a) = Rig::filled(Shape::Replicas, "");
    let (keys, _clients) = stall_writes(&rig, &a);
    stop(a, signal);
    rig.victim().fail(Fault::Cut);
    assert_eq!(rig.victim().direct().get(&keys[0]).as_deref(), Some("0001"));
    rig.victim().heal();
    let b = rig.proxy();
    for key in keys {
        assert_ne!(b.client().get(&key).as_deref(), Some("0001"), "{key}");
    }
}

#[test]
fn writes_in_flight_to_a_stalled_server_outlive_a_kill() {
    end_with_writes_in_flight(Signal::KILL);
}

#[test]
fn writes_in_flight_to_a_stalled_server_outlive_a_shutdown() {
    end_with_writes_in_flight(Signal::TERM);
}

#[test]
fn a_stall_that_ends_in_time_loses_no_value() {
    let (rig, a) = Rig::filled(Shape::Replicas, "");
    let (keys, clients) = stall_writes(&rig, &a);
    rig.victim().heal();
    clients.into_iter().for_each(|mut it| assert_eq!(it.line(), "STORED"));
    rig.settle(&a);
    for key in keys {
        assert_eq!(rig.victim().direct().get(&key).as_deref(), Some("new"), "{key}");
    }
}
