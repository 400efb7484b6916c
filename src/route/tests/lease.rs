use super::rig::play;

#[test]
fn one_client_gets_the_miss_and_the_others_its_value() {
    play(
        "lease { a }",
        "get k         | a get k; a gets shuntly:l1:k; a add shuntly:l1:k ~; a get k | miss
         get k         | a get k; a gets shuntly:l1:k; a get k                       | miss
         @2 get k      | a get k; a gets shuntly:l1:k; a get k
         set k 0 0 1/x | a set k ~; a delete shuntly:l1:k                            | ok
         wait 10ms     | a gets shuntly:l1:k
                       | a gets shuntly:l1:k; a add ~; a get k; a delete shuntly:l1:k
                       | a get k                                                     | hit x",
    );
}

#[test]
fn a_wait_and_a_hold_both_end() {
    play(
        "lease { a, wait = '5ms', hold = '1s' }",
        "get k    | a get k; a gets ~; a add ~; a get k              | miss
         @2 get k | a get k; a gets ~; a get k
         wait 5ms | a gets ~; a get k                                | miss
         wait 1s
         @2 get k | a get k; a gets ~; a cas shuntly:l1:k ~; a get k | miss
         @2 get j | a get j; a gets ~ = down; a get j                | miss",
    );
}

#[test]
fn refresh_gives_one_client_a_miss_before_the_item_expires() {
    play(
        "lease { a, refresh = '5s' }",
        "set k 0 60 1/x | a set k ~; a delete shuntly:l1:k          | ok
         get k          | a mg k v f t                              | hit x
         wait 56s
         get k          | a mg k v f t; a gets ~; a add ~; a mg k t | miss
         @2 get k       | a mg k v f t; a gets ~                    | hit x
         set k 0 4 1/y  | a set k ~; a set shuntly:l1:k ~ -         | ok
         @2 get k       | a mg k v f t; a gets ~                    | hit y",
    );
}

#[test]
fn other_commands_pass() {
    play(
        "lease { a }",
        "mg k              | a mg k         | miss
         gat 5 k           | a gat 5 k      | miss
         replace k 0 0 1/x | a replace ~    | notstored
         invalidate k      | a invalidate k | miss",
    );
}

#[test]
fn plans() {
    play(
        "lease { a }",
        "plan get k         | a get k = hit x t1 | accepted lease
         plan get k         | a get k = miss     | refused lease
         plan incr k 1      | a incr k 1         | plain a
         plan add k 0 0 1/x |                    | call lease",
    );
    play(
        "lease { a, refresh = '5s' }",
        "plan get k  | a mg k v f t = hit x t6 | accepted lease
         plan get k  | a mg k v f t = hit x t5 | refused lease
         plan mg k v | a mg k v t = hit x t5 X | accepted lease",
    );
}
