use super::rig::play;

#[test]
fn every_expiry_that_a_command_sets_is_capped() {
    play(
        "ttl { a, max = '60s' }",
        "set k 0 0 1/x          | a set k 0 60 1/x         | ok
         set k 0 59 1/x         | a set k 0 59 1/x         | ok
         set k 0 2000000030 1/x | a set k 0 2000000030 1/x | ok
         set k 0 2000000090 1/x | a set k 0 60 1/x         | ok
         gat 61 k               | a gat 60 k               | hit x
         ms k 1/x               | a ms k 1 T60/x           | ok
         md k I T99             | a md k I T60             | ok
         ma n N0                | a ma n N60               | hit 0
         touch k -1             | a touch k -1             | ok
         invalidate j           | a invalidate j           | miss",
    );
}

#[test]
fn a_capped_request_stays_on_the_plain_path() {
    play(
        "ttl { a, max = '60s' }",
        "plan touch k 0 | a touch k 60 | plain ttl
         plan touch k 9 | a touch k 9  | plain a
         plan get k     | a get k      | plain a",
    );
}
