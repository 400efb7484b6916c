use super::rig::Rig;
use crate::meter::Event;
use crate::protocol::Key;
use crate::route::overlap::Scope;

#[test]
fn a_bucket_and_its_meter_belong_to_one_proxy() {
    const TREE: &str = "limit { a, per_second = 1 }";
    let (one, other) = (Rig::new(TREE), Rig::new(TREE));
    one.play("get k | a get k | miss").sibling(TREE).play("get k | | refused ~");
    other.play("get k | a get k | miss");
    assert_eq!([one, other].map(|it| it.worker.host().meters.total(Event::Limited)), [1, 0]);
}

#[test]
fn flights_belong_to_one_proxy() {
    const TREE: &str = "near { a, cache = cache }";
    let (one, other) = (Rig::new(TREE), Rig::new(TREE));
    let sibling = one.sibling(TREE);
    one.play("get k | a mg ~ = later hit x");
    sibling.play("get k");
    other.play("get k | a mg ~ = hit y | hit y");
    one.play("release | | hit x");
    sibling.play("wait 1ms | | hit x");
    one.play("delete k | a delete k | miss");
    other.play("get k | | hit y");
}

#[test]
fn stamps_and_writes_under_way_belong_to_one_proxy() {
    const TREE: &str = "namespace { a }";
    let (one, other) = (Rig::new(TREE), Rig::new(TREE));
    let sibling = one.sibling(TREE);
    one.play("get n:k | a mg ~ = hit A; a get n:A:k | miss");
    sibling.play("get n:k | a get n:A:k | miss");
    other.play("get n:k | a mg ~ = hit B; a get n:B:k | miss");

    let key = Key::new(b"k");
    let _write = one.run(Scope::Warm.write(&key, &one.context(1)));
    let may_copy = |rig: Rig| Scope::Warm.permit(&key, &rig.context(1)).is_some();
    assert_eq!([sibling, other].map(may_copy), [false, true]);
}
