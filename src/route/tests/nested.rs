//! What one route needs of another below it.

use super::rig::play;

#[test]
fn a_failover_that_takes_writes_counts_towards_min_writes_when_invalidated() {
    play(
        "replicate { a, route.failover { route.reject(), b }, min_writes = 2 }",
        "md k I | a md k I = ok; b invalidate k        | ok
         md k I | a md k I = ok; b invalidate k = down | refused fewer copies ~",
    );
}

#[test]
fn a_read_for_a_token_is_filled_from_the_old_authority_whatever_the_zone() {
    play(
        "warm { a, from = route.replicate { b, c } }",
        "get k  | a get k; c mg k ~; a get k                       | miss
         gets k | a gets k; b mg k ~ = hit x; a add k ~; a gets k | hit x",
    );
}

#[test]
fn a_chunked_cas_that_nothing_keeps_is_not_found() {
    play(
        "chunk { route.miss(), size = 1024 }",
        "cas k 0 0 1025 7/#1025 | | miss
         add k 0 0 1025/#1025   | | notstored",
    );
}
