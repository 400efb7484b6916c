use super::rig::{Rig, play};

#[test]
fn a_key_has_one_child_for_everything() {
    let (rig, mut used) = (Rig::new("hash { a, b, c }"), std::collections::BTreeSet::new());
    for key in 0..20 {
        let child = rig.ask(&format!("get {key}")).0.remove(0);
        used.insert(child);
        rig.play(&format!(
            "incr {key} 1      | {child} incr {key} 1     | miss
             plan delete {key} | {child} delete {key}     | plain {child}
             invalidate {key}  | {child} invalidate {key} | miss"
        ));
    }
    assert_eq!(used.len(), 3);
}

#[test]
fn every_child_hears_that_a_namespace_is_dropped() {
    play(
        "hash { route.namespace { a }, route.namespace { b } }",
        "plan delete n:* |                                                     | call hash
         delete n:*      | a delete shuntly:n1:n:; b delete shuntly:n1:n: = ok | ok
         owe n:*         | a owe shuntly:n1:n:; b owe shuntly:n1:n:            | miss",
    );
}
