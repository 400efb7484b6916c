use super::rig::play;

#[test]
fn the_next_child_is_tried_only_while_that_is_safe() {
    play(
        "failover { a, b }",
        "get k    | a get k = miss                            | miss
         get k    | a get k = error                           | error ~
         get k    | a get k = timeout; b get k = hit x        | hit x
         get k    | a get k = timeout; b get k = down         | down (sent)
         incr k 1 | a incr k 1 = timeout                      | timeout (sent)
         md k I   | a md k I = timeout                        | timeout (sent)
         incr k 1 | a incr k 1 = down; b incr k 1; a owe k +1 | miss",
    );
}

#[test]
fn a_child_that_was_passed_over_owes_the_key() {
    play(
        "failover { a, b, c }",
        "set k 0 0 1/x | a set k 0 0 1/x                                | ok
         set k 0 0 1/y | a set ~ = timeout; b set ~; a owe k +1         | ok
         add k 0 0 1/z | a add ~ = down; b add ~                        | notstored
         delete k      | a delete k = down; b delete k = down; c delete k
                       | a owe k +1; b owe k +1                         | miss
         invalidate k  | a invalidate k; b invalidate k; c invalidate k | ok",
    );
}

#[test]
fn on_miss_reads_on_and_so_writes_invalidate_the_later_children() {
    play(
        "failover { a, b, c, on_miss = true }",
        "get k         | a get k; b get k = down; c get k = hit x              | hit x
         get k         | a get k; b get k; c get k = down                      | miss
         set k 0 0 1/x | a set ~; b invalidate k +1; c invalidate k +1         | ok
         delete j      | a delete j; b invalidate j +1; c invalidate j +1 = ok | ok",
    );
}

#[test]
fn plans() {
    play(
        "failover { a, b }",
        "plan get k    | a get k    | plain failover
         plan incr k 1 | a incr k 1 | plain failover",
    );
    play(
        "failover { a, b, on_miss = true }",
        "plan get k    | a get k = hit x | accepted failover
         plan get k    | a get k = miss  | refused failover
         plan delete k |                 | call failover",
    );
    play("failover { a, route.warm { b, from = c } }", "plan delete k |  | call failover");
    play("failover { route.select(error), b }", "plan get k |  | call failover");
}

#[test]
fn only_if_down_goes_on_from_no_other_failure() {
    play(
        "failover { a, b, only_if_down = true }",
        "get k         | a get k = timeout                   | timeout (sent)
         set k 0 0 1/x | a set ~ = timeout                   | timeout (sent)
         set k 0 0 1/x | a set ~ = down; b set ~; a owe k +1 | ok
         get k         | a get k = down; b get k             | hit x~",
    );
}
