use super::rig::play;

#[test]
fn miss_answers_like_a_cache_that_keeps_nothing() {
    play(
        "miss()",
        "set k 0 0 1/x    |  | notstored
         append k 0 0 1/x |  | notstored
         cas k 0 0 1 5/x  |  | miss
         get k            |  | miss
         incr k 1         |  | miss
         invalidate k     |  | miss
         plan get k       |  | call miss",
    );
}

#[test]
fn reject_sends_nothing_so_even_a_conditional_command_fails_over() {
    play(
        "reject('closed')",
        "get k        |  | refused closed
         invalidate k |  | refused closed",
    );
    play("failover { route.reject(), a }", "incr k 1 | a incr k 1 | miss");
}
