use super::rig::play;

#[test]
fn every_command_and_invalidation_takes_the_new_key() {
    play(
        "rewrite { a, strip = 'v1:', prepend = 'p:' }",
        "set v1:k 0 0 1/1 | a set p:k 0 0 1/1 | ok
         incr k 1         | a incr p:k 1      | hit 2
         get v1:v1:k      | a get p:v1:k      | miss
         get #249         | a get p:#249      | error CLIENT_ERROR ~
         owe v1:k         | a owe p:k         | miss
         invalidate v1:k  | a invalidate p:k  | ok",
    );
}

#[test]
fn a_plan_carries_every_change_and_falls_back_on_the_first_route_to_make_one() {
    play(
        "rewrite { route.ttl { route.rewrite { a, prepend = 'q:' }, max = 60 }, prepend = 'p:' }",
        "plan touch k 0 | a touch q:p:k 60 | plain rewrite
         plan get #249  |                  | call rewrite",
    );
    play(
        "rewrite { route.warm { a, from = b }, prepend = 'p:' }",
        "plan get k    | a get p:k = miss | refused rewrite
         plan delete k |                  | call rewrite",
    );
}
