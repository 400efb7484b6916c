use super::rig::play;

#[test]
fn a_command_goes_by_its_name_before_its_class() {
    play(
        "command({ read = a, gets = b, delete = b }, c)",
        "gat 5 k       | a gat 5 k                                           | miss
         gets k        | b gets k                                            | miss
         mg k c        | b mg k c                                            | miss
         md k          | b md k                                              | miss
         touch k 5     | c touch k 5                                         | miss
         plan get k    | a get k                                             | plain a
         plan incr k 1 | c incr k 1                                          | plain c
         invalidate k  | b invalidate k; a invalidate k = ok; c invalidate k | ok",
    );
}

#[test]
fn a_listener_has_its_own_child_but_invalidates_all() {
    play(
        "listener({ second = b }, a)",
        "get k         | a get k                                    | miss
         @2 delete k   | b delete k                                 | miss
         @2 plan get k | b get k                                    | plain b
         invalidate k  | b invalidate k = down; a invalidate k = ok | down",
    );
}

#[test]
fn a_branch_that_refuses_does_not_fail_the_invalidation_of_the_others() {
    play(
        "warm { a, from = route.listener { first = b } }",
        "delete k | a delete k; b invalidate k +1 = ok | ok",
    );
    play(
        "replicate { a, route.command { read = b, write = b, delete = b }, min_writes = 2 }",
        "set k 0 0 1/x | a set ~; b set ~            | ok
         md k I        | a md k I; b invalidate k +1 | ok",
    );
    play("command { read = a }", "invalidate k | a invalidate k | refused no route");
}
