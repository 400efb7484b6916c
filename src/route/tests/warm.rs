use super::rig::play;

#[test]
fn a_miss_is_filled_from_the_old_route() {
    play(
        "warm { a, from = b }",
        "get k  | a get k; b mg k v f t u = hit x f7 t60; a add k 7 60 1/x | hit x
         get k  | a get k                                                  | hit x
         gets j | a gets j; b mg j ~ = hit y; a add j ~; a gets j          | hit y
         get i  | a get i; b mg i ~; a get i                               | miss
         get i  | a get i; b mg i ~ = down                                 | miss
         get i  | a get i = down                                           | down
         me i   | a me i                                                   | miss",
    );
}

#[test]
fn writes_invalidate_the_old_route_and_fill_first_if_they_need_the_item() {
    play(
        "warm { a, from = b }",
        "set k 0 0 1/x | a set ~; b invalidate k +1         | ok
         set k 0 0 1/x | a set ~ = down; b invalidate k     | down
         delete j      | a delete j; b invalidate j +1 = ok | ok
         add k 0 0 1/y | a get k; a add ~                   | notstored
         incr n 1      | a get n; b mg n ~ = hit 1; a add n ~
                       | a incr n 1; b invalidate n +1      | hit 2
         touch t 9     | a get t; b mg t ~ = hit 1; a add t ~
                       | a touch t 9; b invalidate t +1     | ok
         invalidate k  | a invalidate k; b invalidate k     | ok",
    );
}

#[test]
fn an_item_that_cannot_be_copied_stays() {
    play(
        "warm { a, from = b }",
        "get k           | a get k; b mg k ~ = hit x t? | hit x
         mg k v          | a mg k v; b mg k ~ = hit x X; b mg k v = hit x | hit x
         gets k          | a gets k; b mg k ~ = hit x; a add k ~ = miss; b gets k = hit x | hit x
         incr k 1        | a get k; b mg k ~ = hit 1 t?; b incr k 1 = hit 2; a invalidate k | hit 2
         cas k 0 0 1 5/y | a get k; b get k = hit x; b cas ~ = exists | exists",
    );
}

#[test]
fn a_fill_never_undoes_a_delete() {
    play(
        "warm { a, from = b }",
        "get k       | a get k; b mg k ~ = later hit old
         @2 delete k | a delete k; b invalidate k +1 | miss
         release     |                               | hit old
         get j       | a get j; b mg j ~ = hit old; a add j ~ = later
         @2 delete j
         release     | a delete j; b invalidate j +1 | hit old; ok",
    );
}

#[test]
fn plans() {
    play(
        "warm { a, from = b }",
        "plan get k    | a get k = hit x | accepted warm
         plan get k    | a get k = miss  | refused warm
         plan delete k |                 | call warm",
    );
}
