use super::rig::play;

#[test]
fn the_longest_prefix_picks_the_child() {
    play(
        "prefix({ u = a, ['u:x'] = b }, c)",
        "get u          | a get u          | miss
         delete u:x1    | b delete u:x1    | miss
         incr xu 1      | c incr xu 1      | miss
         plan get u:x   | b get u:x        | plain b
         plan get v     | c get v          | plain c
         invalidate u:y | a invalidate u:y | miss
         owe v          | c owe v          | miss",
    );
    play("prefix { u = a }", "get v |  | refused no route");
}
