//! A server misses writes that went through one proxy, and another proxy reads.

use crate::gate::Fault;
use crate::rig::{Found, Rig, Shape, key, lapses, read_all};

macro_rules! in_every_shape {
    ($($case:ident),*) => {$(
        mod $case {
            in_every_shape!($case: replicas Replicas, gutter Gutter, both Both,
                replicate Replicate, plain Plain);
        }
    )*};
    ($case:ident: $($name:ident $shape:ident),*) => {$(
        #[test]
        fn $name() {
            super::$case(super::Shape::$shape);
        }
    )*};
}

in_every_shape!(
    a_proxy_that_slept_through_the_outage_reads_first,
    every_proxy_is_replaced_during_the_outage,
    only_one_proxy_is_cut_off,
    the_server_fails_again_after_the_writer_has_died
);

/// What the sleeper finds. The writer is kept from the server until then, so it cannot help.
fn sleep_through_an_outage(shape: Shape, settings: &str) -> (Rig, Found) {
    let (rig, a) = Rig::filled(shape, settings);
    let b = rig.reader();
    rig.victim().fail(Fault::Cut);
    rig.write_in_outage(&a);
    rig.victim().fail_for(&a, Fault::Cut);
    let found = rig.read(&b);
    rig.victim().heal();
    rig.settle(&a);
    rig.assert_fresh(&a);
    (rig, found)
}

fn a_proxy_that_slept_through_the_outage_reads_first(shape: Shape) {
    assert_eq!(sleep_through_an_outage(shape, "").1, Found::default());
}

#[test]
fn without_sharing_the_sleeper_reads_stale_values_and_servers_get_nothing_extra() {
    let (rig, found) = sleep_through_an_outage(Shape::Both, "share_missed_writes = false");
    assert!(found.stale > 100, "{found:?}");
    assert!(rig.gates.iter().all(|it| !it.sent().replace("shuntly:probe", "").contains("shuntly")));
}

fn every_proxy_is_replaced_during_the_outage(shape: Shape) {
    let (rig, a) = Rig::filled(shape, "");
    drop(rig.reader());
    rig.orphan_writes(a);
    let during = rig.proxy();
    rig.assert_fresh(&during);
    rig.victim().fail_for(&during, Fault::Cut);
    let after = rig.proxy();
    rig.assert_fresh(&after);
    rig.victim().heal();
    rig.settle(&during);
    rig.assert_fresh(&during);
    // The server is in use again, and nothing that is left over deletes what it is given.
    rig.write(&after);
    rig.assert_all_hit(&during);
    assert_eq!(after.metric("shuntly_fleet_lapses_total"), 0.0);
}

fn only_one_proxy_is_cut_off(shape: Shape) {
    let (rig, a) = Rig::filled(shape, "");
    let b = rig.reader();
    rig.victim().fail_for(&a, Fault::Cut);
    rig.write_in_outage(&a);
    rig.keep_busy(&b);
    rig.assert_fresh(&b);
    rig.write(&b);
    rig.keep_busy(&a);
    rig.assert_fresh(&a);
}

fn the_server_fails_again_after_the_writer_has_died(shape: Shape) {
    let (rig, a) = Rig::filled(shape, "");
    let b = rig.reader();
    rig.orphan_writes(a);
    rig.victim().heal();
    rig.write(&b);
    rig.victim().fail(Fault::Cut);
    rig.assert_fresh(&b);
}

#[test]
fn a_missed_flush_all_is_shared() {
    for is_known_down in [false, true] {
        let (rig, mut a) = Rig::filled(Shape::Both, "");
        let b = rig.reader();
        rig.victim().fail(Fault::Cut);
        if is_known_down {
            rig.write_in_outage(&a);
        }
        // The witnesses are flushed too, and here they are slow about it.
        rig.gates[1..].iter().for_each(|it| it.fail(Fault::Holding("flush_all")));
        let mut client = a.client();
        client.send("flush_all\r\n");
        crate::support::wait_until("the flush is on its way", || {
            rig.gates[1..].iter().all(|it| it.sent().contains("flush_all"))
        });
        rig.keep_busy(&a);
        rig.gates[1..].iter().for_each(|it| it.heal());
        client.line();
        a.process.kill();
        rig.victim().heal();
        assert_eq!(read_all(b.client()).iter().flatten().count(), 0);
    }
}

#[test]
fn one_proxy_with_a_bad_network_does_not_take_a_server_from_the_others() {
    let (rig, a) = Rig::filled(Shape::Plain, "");
    let b = rig.reader();
    rig.victim().fail_for(&a, Fault::Cut);
    let exposed = Vec::from_iter(rig.exposed().map(key));
    let (written, read) = exposed.split_at(exposed.len() / 2);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let (mut client, began) = (a.client(), std::time::Instant::now());
            // Long enough for several clearances to run out.
            let goes_on = |_: &_| began.elapsed() < 2 * crate::rig::PROMISED;
            for key in written.iter().cycle().take_while(goes_on) {
                assert!(client.ask(&format!("delete {key}")).starts_with("SERVER_ERROR"));
            }
        });
        let mut client = b.client();
        for key in read.iter().cycle().take_while(|_| !writer.is_finished()) {
            assert_eq!(client.get(key).as_deref(), Some("0001"));
        }
    });
    assert_eq!(rig.victim().direct().get(&written[0]), None);
    assert_eq!((b.metric("shuntly_server_state_changes_total"), lapses(&b, "lost")), (0.0, 0.0));
}
