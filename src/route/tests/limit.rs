use super::rig::play;

#[test]
fn tokens_come_back_with_time_up_to_the_burst() {
    play(
        "limit { a, per_second = 1, burst = 2 }",
        "plan get k   |                | call limit
         get k        | a get k        | miss
         delete k     | a delete k     | miss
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
