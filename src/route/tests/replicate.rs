use super::rig::play;

#[test]
fn reads_prefer_the_own_zone_and_tokens_come_from_the_authority() {
    play(
        "replicate { a, b, c }",
        "get k          | c get k                           | miss
         get k          | c get k = down; a get k = hit x   | hit x
         gets k         | a gets k = down; b gets k = hit x | hit x
         plan get k     | c get k                           | plain replicate
         plan gets k    | a gets k                          | plain replicate
         plan touch k 5 |                                   | call replicate",
    );
}

#[test]
fn a_miss_does_not_cost_the_right_to_recompute_that_its_hedge_got() {
    play(
        "replicate { a, b, hedge = '5ms' }",
        "mg k v    | a mg k v = later miss
         wait 10ms | b mg k v = hit x X W
         release   |                                    | hit x W",
    );
}

#[test]
fn a_late_read_is_hedged_once_and_only_a_hit_wins() {
    play(
        "replicate { a, b, cache, hedge = '5ms' }",
        "get k      | a get k = later hit x
         wait 10ms  | b get k = hit y           | hit y
         release
         get k      | a get k = later hit x
         wait 1s    | b get k = miss
         release    |                           | hit x
         get k      | a get k = later timeout
         wait 10ms  | b get k = down
         release    | cache get k = hit z       | hit z
         gets k     | a gets k = later hit x
         wait 1s
         release    |                           | hit x",
    );
    for tree in
        ["replicate { a, b, hedge = 'off' }", "replicate { route.chunk { a }, b, hedge = 0.005 }"]
    {
        play(
            tree,
            "get k | a ~ = later miss
             wait 1s
             release | | miss",
        );
    }
}

#[test]
fn writes_go_to_every_copy_and_one_that_missed_owes_the_key() {
    play(
        "replicate { a, b }",
        "set k 0 0 1/x | a set ~ = down; b set ~; a owe k        | ok
         touch k 9     | a touch k 9; b touch k 9                | ok
         gats 9 k      | a gats 9 k; b gats 9 k                  | miss
         delete k      | a delete k = timeout; b delete k = down | timeout (sent)
         invalidate k  | a invalidate k; b invalidate k          | ok",
    );
    play(
        "replicate { a, b, min_writes = 2 }",
        "set k 0 0 1/x | a set ~; b set ~ = error; b owe k | refused fewer copies ~
         delete k      | a delete k; b delete k            | ok",
    );
}

#[test]
fn the_authority_decides_and_the_others_follow() {
    play(
        "replicate { a, b }",
        "add k 7 60 1/1 | a add ~; a mg k v f t u; b set k 7 60 1/1            | ok
         add k 0 0 1/2  | a add ~                                              | notstored
         incr k 1       | a incr k 1; a mg ~; b set k 7 60 1/2 = down; b owe k | hit 2
         incr k 1       | a incr k 1 = timeout                                 | timeout (sent)
         incr k 1       | a incr k 1 = down; b incr k 1; a owe k               | hit 2
         incr k 1       | a incr k 1; a mg ~ = hit 3 t?; b invalidate k +1     | hit 3
         md k I         | a md k I; b invalidate k +1                          | ok
         incr k 1       | a incr k 1; a mg ~ = hit 4 X; b invalidate k +1      | hit 4",
    );
}

#[test]
fn a_copy_does_not_overtake_a_write() {
    play(
        "replicate { a, b }",
        "add k 0 0 1/x | a add ~; a mg ~ = later
         @2 delete k   | a delete k; b delete k | ok
         release       | b invalidate k +1      | ok",
    );
}

#[test]
fn reading_an_item_to_copy_it_takes_no_lease() {
    play(
        "replicate { route.lease { a, refresh = '5s' }, b }",
        "set k 0 60 1/1 | a set k ~; a delete ~; b set k ~      | ok
         wait 56s
         incr k 1       | a incr k 1; a mg k ~; b set k 0 4 1/2 | hit 2",
    );
}

#[test]
fn repair_copies_back_what_another_copy_has() {
    play(
        "replicate { a, b, repair = true }",
        "get k      | a get k; b mg k v f t u = hit 1 f7 t60; a add k 7 60 1/1 | hit 1
         incr j 1   | a gets j; b mg j ~ = hit 1; a add j ~; a gets j
                    | a incr j 1; a mg j ~; b set j 0 0 1/2                    | hit 2
         plan get k | a get k = hit x | accepted replicate
         plan get k | a get k = miss                                           | refused replicate",
    );
}
