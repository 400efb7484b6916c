use super::rig::play;

#[test]
fn a_copy_serves_plain_reads_until_its_ttl() {
    play(
        "near { a, cache = cache, ttl = '1s' }",
        "plan get k    |                      | call near
         get k         | a mg k v f t = hit x | hit x
         mg k v        |                      | hit x
         plan get k    |                      | hit x
         gets k        | a gets k             | miss
         plan mg k t   | a mg k t             | plain a
         plan delete k | a delete k           | plain a
         wait 1s
         get k         | a mg k v f t         | miss",
    );
}

#[test]
fn some_replies_are_not_kept() {
    play(
        "near { a, cache = cache, ttl = '1h' }",
        "get k | a mg ~ = miss            | miss
         get k | a mg ~ = down            | down
         get k | a mg ~ = hit stale X     | hit stale
         get k | a mg ~ = hit expiring t1 | hit expiring
         get k | a mg ~                   | miss",
    );
    play(
        "near { a, cache = cache, only_hot = true }",
        "get k      | a get k = hit cold | hit cold
         get k      | a get k            | miss
         plan get k | a get k            | plain a",
    );
}

#[test]
fn any_write_or_invalidation_ends_the_copy() {
    play(
        "near { a, cache = cache, ttl = '1h' }",
        "get k        | a mg ~ = hit 1       | hit 1
         incr k 1     | a incr k 1 = timeout | timeout (sent)
         get k        | a mg ~ = hit 2       | hit 2
         owe k        | a owe k              | miss
         get k        | a mg ~ = hit 3       | hit 3
         invalidate k | a invalidate k       | miss
         get k        | a mg ~               | miss",
    );
    play(
        "rewrite { route.command({ read = route.near { a, cache = cache } }, a), prepend = 'p:' }",
        "get k    | a mg p:k ~ = hit old | hit old
         get k    |                      | hit old
         delete k | a delete p:k         | miss
         get k    | a mg p:k ~           | miss",
    );
}

#[test]
fn misses_share_a_fill_unless_a_write_spoils_it() {
    play(
        "near { a, cache = cache }",
        "get k       | a mg ~ = later hit x
         @2 get k
         release     |            | hit x; hit x
         get j       | a mg ~ = later hit old
         @2 delete j | a delete j | miss
         @2 get j
         release     | a mg j ~   | hit old; miss",
    );
}

#[test]
fn routes_that_share_a_cache_keep_their_copies_apart() {
    play(
        "listener({ second = route.near { b, cache = cache } }, route.near { a, cache = cache })",
        "get k    | a mg ~ = hit x | hit x
         @2 get k | b mg ~ = hit y | hit y
         get k    |                | hit x",
    );
}
