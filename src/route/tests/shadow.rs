use super::rig::play;

#[test]
fn the_copy_neither_delays_nor_changes_the_reply() {
    play(
        "shadow { a, b }",
        "get k         | a get k; b get k = hit x              | miss
         set k 0 0 1/x | a set ~; b set k 0 0 1/x = later down | ok
         incr n 1      | a incr n 1 = down; b incr n 1         | down
         invalidate k  | a invalidate k; b invalidate k        | ok
         plan get k    |                                       | call shadow",
    );
}

#[test]
fn a_copy_that_took_the_write_keeps_it() {
    play(
        "failover { route.shadow { a, b }, b }",
        "set k 0 0 1/x | a set ~ = down; b set ~; a owe k +1; b set ~; b invalidate k +1 | ok
         get k         | a get k = down; b get k; b get k                                | hit x",
    );
}

#[test]
fn a_key_outside_the_share_stays_on_the_plain_path() {
    play(
        "shadow { a, b, percent = 0 }",
        "plan get k   | a get k        | plain a
         delete k     | a delete k     | miss
         invalidate k | a invalidate k | miss",
    );
}
