use super::rig::play;

#[test]
fn the_function_sends_what_it_likes() {
    play(
        "custom(function(req) return route.all({ a, { b, req:with { key = 'j' } } }, req)[2] end)",
        "incr k 1     | a incr k 1; b incr j 1 = hit 2      | hit 2
         plan get k   |                                     | call custom
         invalidate k | a invalidate k; b invalidate j = ok | ok",
    );
    play(
        "custom(function(req) return (route.first({ a, b, c }, req)) end)",
        "get k | a get k = later hit x; b get k = down; c get k = hit y | hit y",
    );
    play(
        "custom(function(req) return req.command == 'get' and req:hit('x') or a end)",
        "get k    |            | hit x
         delete k | a delete k | miss
         owe k    | a owe k    | miss",
    );
}

#[test]
fn a_function_that_was_passed_over_sends_nothing() {
    play(
        "custom(function(req) a:send(req:with { command = 'touch', ttl = 1 }) return b end)",
        "invalidate k | a touch k 1; b invalidate k | miss
         owe k        | a owe k; b owe k            | miss",
    );
}

#[test]
fn a_failure_after_a_send_is_not_safe_to_retry() {
    play(
        "failover { route.custom(function(req) a:send(req) return req:fail('no') end), b }",
        "incr k 1 | a incr k 1       | refused no (sent)
         get k    | a get k; b get k | miss",
    );
    play(
        "custom(function(req) return req:not_stored() end)",
        "get k |  | refused the route script failed ~",
    );
}

#[test]
fn a_request_that_is_kept_never_stands_for_a_later_one() {
    play(
        "custom(function(req) kept = kept or req return a:send(kept) end)",
        "get k | a get k | miss
         get j |         | refused the route script failed ~",
    );
}

#[test]
fn a_function_can_catch_its_misuse_of_send() {
    play(
        "custom(function(req)
           local reply = a:send(req)
           assert(not pcall(a.send, a, reply) and not pcall(a.send, req) and not pcall(route.all, a))
           assert(not pcall(req.miss, reply) and getmetatable(req) == false)
           return b:send(req)
         end)",
        "get k | a get k; b get k = hit x | hit x",
    );
}
