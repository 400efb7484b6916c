use super::rig::play;

#[test]
fn tokens_come_back_with_time_up_to_the_burst() {
    play(
        "limit { a, per_second = 1, burst = 2 }",
        "plan get k   | a get k        | plain a
         delete k     | a delete k     | miss
         plan get k   |                | call limit
         incr k 1     |                | refused rate limit exceeded
         invalidate k | a invalidate k | miss
         wait 1s
         get k        | a get k        | miss
         get k        |                | refused ~
         wait 1h
         get k        | a get k        | miss
         get k        | a get k        | miss
         get k        |                | refused ~",
    );
}

#[test]
fn a_plan_that_ends_in_a_call_takes_no_token() {
    play(
        "limit { route.replicate { a, b }, per_second = 1, burst = 1 }",
        "plan delete k |                        | call limit
         delete k      | a delete k; b delete k | miss
         delete k      |                        | refused ~",
    );
}
