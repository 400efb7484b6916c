use super::rig::Rig;

#[test]
fn a_pool_with_replicas_keeps_a_key_on_that_many_servers() {
    let rig = Rig::new("prefix({}, pools.three)");
    rig.play(
        "add k 0 0 1/1 | three add ~    | ok
         incr k 1      | three incr k 1 | hit 2
         plan get k    | three get k    | plain three
         plan delete k |                | call three",
    );
    assert_eq!(rig.on_each_server("three", "get k"), ["hit 2", "hit 2", "miss"]);
    rig.play("invalidate k | three invalidate k | ok");
    assert_eq!(rig.on_each_server("three", "get k"), ["miss"; 3]);
}
