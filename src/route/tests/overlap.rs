use futures_util::FutureExt;

use super::rig::Rig;
use crate::protocol::Key;
use crate::route::Context;
use crate::route::overlap::Scope::{Replicas, Warm};

fn with_a_key(test: impl AsyncFnOnce(&Key, &Context)) {
    let rig = Rig::new("miss()");
    rig.run(test(&Key::new(b"k"), &rig.context(1)));
}

#[test]
fn a_write_that_overlaps_the_read_spoils_a_copy_of_its_key_and_scope() {
    with_a_key(async |key, context| {
        let other = &Key::new(b"other");
        let permits = [(Warm, key), (Warm, other), (Replicas, key)]
            .map(|(scope, key)| scope.permit(key, context).unwrap());
        let write = Warm.write(key, context).await;
        assert!(Warm.permit(key, context).is_none());
        assert!(Warm.permit(key, &write.context).is_some(), "a write may copy its own value");
        drop(write);
        assert_eq!(permits.map(|it| it.commit(context).is_some()), [false, true, true]);
    });
}

#[test]
fn a_write_waits_for_a_copy_to_land_but_not_for_ever() {
    with_a_key(async |key, context| {
        let commit = Warm.permit(key, context).unwrap().commit(context).unwrap();
        assert!(Warm.write(key, &commit.context).now_or_never().is_some(), "the copy's own");
        let started = context.now();
        Warm.write(key, context).await;
        assert_eq!(context.now().seconds() - started.seconds(), 30);
        let mut write = Box::pin(Warm.write(key, context));
        assert!(write.as_mut().now_or_never().is_none());
        drop(commit);
        assert!(write.now_or_never().is_some());
    });
}

#[test]
fn a_flush_is_a_write_to_every_key() {
    with_a_key(async |key, context| {
        let before = Warm.permit(key, context).unwrap();
        let commit = before.commit(context).unwrap();
        let mut flush = Box::pin(context.proxy().overlaps.flushing(async {}));
        assert!(flush.as_mut().now_or_never().is_none());
        let during = Warm.permit(key, context).unwrap();
        drop(commit);
        assert!(flush.now_or_never().is_some());
        let permits = [before, during, Warm.permit(key, context).unwrap()];
        assert_eq!(permits.map(|it| it.commit(context).is_some()), [false, false, true]);
    });
}
