use super::rig::{Rig, play};

#[test]
fn the_first_target_answers_and_the_others_follow() {
    play(
        "broadcast { a, b, c }",
        "get k         | a get k                                             | miss
         set k 0 0 1/x | a set ~; b set k 0 0 1/x = later; c set k 0 0 1/x   | ok
         get k         | a get k                                             | hit x~
         release       |                                                     |
         gat 9 k       | a gat 9 k; b touch k 9; c touch k 9                 | hit x~
         delete k      | a delete k = down; b delete k; c delete k           | down
         plan get k    | a get k                                             | plain a
         plan delete k |                                                     | call broadcast",
    );
}

#[test]
fn a_conditional_command_is_decided_once() {
    play(
        "broadcast { a, b }",
        "add k 3 9 1/1 | a add k 3 9 1/1; b set k 3 9 1/1 | ok
         add k 0 0 1/2 | a add ~                          | notstored
         incr k 1      | a incr k 1; b invalidate k +1    | ~2~
         incr k 1      | a incr k 1 = timeout             | timeout (sent)",
    );
}

#[test]
fn a_target_that_fails_a_write_owes_the_key() {
    play(
        "broadcast { a, b }",
        "set k 0 0 1/x | a set ~; b set ~ = timeout; b owe k | ok
         set k 0 0 1/x | a set ~; b set ~ = error; b owe k   | ok
         invalidate k  | a invalidate k; b invalidate k      | ok
         owe k         | a owe k; b owe k                    | miss",
    );
}

#[test]
fn writes_to_one_key_reach_a_target_in_order() {
    play(
        "broadcast { a, b }",
        "set k 0 0 1/x | a set ~; b set k 0 0 1/x = later | ok
         set k 0 0 1/y | a set ~                          | ok
         delete j      | a delete j; b delete j           | miss
         release       | b set k 0 0 1/y                  |",
    );
}

#[test]
fn a_write_that_could_land_after_an_owed_delete_is_owed_again() {
    play(
        "broadcast { a, b }",
        "set k 0 0 1/x | a set ~; b set ~ = later | ok
         owe k         | a owe k; b owe k         | miss
         release       | b owe k                  |",
    );
}

#[test]
fn another_worker_s_read_of_a_target_waits_for_the_write() {
    let tree = "command({ get = b }, route.broadcast { a, b })";
    let one = Rig::new(tree);
    let other = one.sibling(tree);
    one.play("set k 0 0 1/x | a set ~; b set ~ = later | ok");
    other.play(
        "plan get k |         | call b
         plan get j | b get j | plain b
         get k      |         |",
    );
    one.play("release |  |");
    other.play("wait 1ms | b get k = hit x | hit x");
}

#[test]
fn a_broadcast_within_a_broadcast_is_part_of_its_write() {
    play(
        "broadcast { a, route.broadcast { route.miss(), b } }",
        "set k 0 0 1/x | a set ~; b set k 0 0 1/x = later | ok
         set k 0 0 1/y | a set ~                          | ok
         release       | b set k 0 0 1/y                  |",
    );
}

#[test]
fn past_the_bound_a_target_owes_the_key_instead() {
    let rig = Rig::new("broadcast { a, b }");
    rig.play("set k 0 0 1/x | a set ~; b set ~ = later | ok");
    (1..4096).for_each(|_| assert_eq!(rig.ask("delete k").0, "a delete k"));
    rig.play("set j 0 0 1/x | a set ~; b owe j | ok");
}
