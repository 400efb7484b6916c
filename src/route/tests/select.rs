use super::rig::play;

#[test]
fn the_function_picks_for_calls_and_plans_alike() {
    play(
        "select(function(req) return req.listener == 'second' and c or pools[req.key] end)",
        "get a           | a get a    | miss
         incr b 1        | b incr b 1 | miss
         @2 delete a     | c delete a | miss
         plan get b      | b get b    | plain b
         get none        |            | refused the route script failed ~
         plan get none   |            | refused the route script failed ~
         invalidate none |            | refused the route script failed ~",
    );
}

#[test]
fn an_invalidation_goes_where_reads_and_deletes_do() {
    play(
        "select(function(req) return req.command == 'get' and a or b end)",
        "invalidate k | a invalidate k = ok; b invalidate k | ok
         owe k        | a owe k; b owe k                    | miss",
    );
}
