use super::*;
use crate::store::Settings;

pub(in crate::pool) fn server(host: &Arc<Host>, address: &str) -> Arc<Health> {
    let policy = Policy {
        endpoint: Endpoint::embedded(host.store(Settings::default()).unwrap()),
        max_failures: 3,
        probe_interval: Duration::from_secs(1),
        missed_writes: 100_000,
        rejoin: Rejoin::Serve,
        down_if_slow: false,
    };
    Health::new(host.clone(), address.into(), policy)
}

fn key(number: usize) -> Key {
    Key::new(format!("key:{number}").as_bytes())
}

fn pass(health: &Health) -> Vec<Delete> {
    health.start_pass();
    std::iter::from_fn(|| health.next_batch()).flatten().collect()
}

#[test]
fn other_keys_are_served_without_the_lock() {
    let health = server(&Arc::new(Host::real()), "a:1");
    health.missed(&key(0), &[]);
    health.fence(&[key(1).hash()]);
    assert_eq!([0, 1].map(|it| health.standing(&key(it))), [Standing::Owed, Standing::Unavailable]);
    let others = || (2..10_000).map(key);
    assert!(others().all(|key| health.serves(&key)));
    let sifted = Vec::from_iter(others().filter(|key| !health.withheld.may_have(key.hash())));
    let _locked = health.locked.lock();
    assert!(sifted.len() > 9980 && sifted.iter().all(|key| health.serves(key)));
}

#[test]
fn a_key_is_withheld_until_its_last_fence_and_its_last_miss_are_gone() {
    let (health, key) = (server(&Arc::new(Host::real()), "a:1"), key(0));
    health.fence(&[key.hash(); 2]);
    health.missed(&key, &[]);
    for _ in 0..2 {
        assert!(pass(&health).is_empty() && !health.serves(&key));
        health.unfence(&[key.hash()]);
    }
    let early = pass(&health);
    health.missed(&key, &[]);
    health.settle(&early[0]);
    let late = pass(&health);
    assert!(!health.serves(&key));
    health.settle(&late[0]);
    assert!(health.is_clear() && !health.withheld.may_have(key.hash()));
}

#[test]
fn stand_ins_owe_their_copies_when_a_key_is_settled_or_its_server_leaves() {
    let host = Arc::new(Host::real());
    let (primary, spare) = (server(&host, "a:1"), server(&host, "b:1"));
    for key in (0..1000).map(key) {
        primary.missed(&key, &[Location { server: spare.id, key: key[..].into() }]);
    }
    primary.settle(&pass(&primary)[0]);
    assert_eq!((spare.owed(), spare.standing(&key(0))), (1, Standing::Owed));
    drop(primary);
    assert_eq!(spare.owed(), 1000);
}

#[test]
fn an_identity_finds_the_newest_server_that_is_still_there() {
    let host = Arc::new(Host::real());
    let find = || host.directory.find(ServerId::of("a:1"));
    let (old, new) = (server(&host, "a:1"), server(&host, "a:1"));
    assert!(Arc::ptr_eq(&find().unwrap(), &new));
    drop(new);
    assert!(Arc::ptr_eq(&find().unwrap(), &old));
    drop(old);
    assert!(find().is_none());
}
