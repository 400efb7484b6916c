use super::rig::play;

#[test]
fn only_a_key_that_a_server_would_refuse_is_changed() {
    play(
        "digest { a }",
        "set #251 0 0 1/x | a set #128#d1#~ 0 0 1/x | ok
         get #251         | a get #128#d1#~         | hit x
         get #252         | a get #128#d1#~         | miss
         get #250         | a get #250              | miss
         plan get #250    | a get #250              | plain a
         plan get #251    |                         | call digest
         invalidate #251  | a invalidate #128#d1#~  | ok",
    );
}
