use super::rig::play;

#[test]
fn a_stamp_is_folded_into_the_key_until_it_is_dropped() {
    play(
        "namespace { a }",
        "get n:k         | a mg shuntly:n1:n: ~              | miss
         set n:k 0 0 1/x | a mg ~; a gets shuntly:n1:n:; a add shuntly:n1:n: 0 0 12/~
                         | a set n:~:k 0 0 1/x               | ok
         get n:k         | a mg shuntly:n1:n: ~; a get n:~:k | hit x
         get n:k         | a get n:~:k                       | hit x
         plan get n:k    | a get n:~:k                       | plain namespace
         plan delete n:k |                                   | call namespace
         delete n:*      | a delete shuntly:n1:n:            | ok
         get n:k         | a mg shuntly:n1:n: ~              | miss
         get k           | a get k                           | miss
         get shuntly:k   | a get shuntly:k                   | miss
         plan get n:k    |                                   | call namespace",
    );
}

#[test]
fn reads_go_by_an_old_stamp_and_writes_never_do() {
    play(
        "namespace { a, cache_for = '1s' }",
        "get n:k        | a mg ~ = hit A; a get n:A:k          | miss
         wait 1s
         get n:k        | a mg ~ = hit B; a get n:B:k          | miss
         incr n:k 1     | a gets ~ = hit C; a incr n:C:k 1     | miss
         get n:k        | a mg ~ = hit C; a get n:C:k          | miss
         invalidate n:k | a gets ~ = hit D; a invalidate n:D:k | miss",
    );
}

#[test]
fn an_item_that_cannot_be_named_goes_with_its_namespace() {
    play(
        "namespace { a }",
        "delete n:k | a mg ~ = down; a gets ~ = down; a delete shuntly:n1:n: | down
         owe n:k    | a mg ~ = down; a gets ~ = down; a owe shuntly:n1:n:    | down
         incr n:k 1 | a mg ~ = down; a gets ~ = timeout                      | timeout",
    );
}

#[test]
fn a_drop_ends_the_near_copies_of_its_items() {
    play(
        "near { route.namespace { a }, cache = cache }",
        "get n:k    | a mg ~ = hit A; a mg n:A:k ~ = hit x | hit x
         get n:k    |                                      | hit x
         delete n:* | a delete ~                           | miss
         get n:k    | a mg shuntly:n1:n: ~                 | miss",
    );
}
