use super::rig::play;

#[test]
fn a_big_value_is_its_pieces_and_then_a_manifest() {
    play(
        "chunk { a, size = 1024, max = 4096 }",
        "set k 7 60 1025/#1025 | a set ~:0 0 60 1024/#1024; a set ~:1 0 60 1/x
                               | a gets k; a set k 7 60 48/~                      | ok
         get k                 | a get k; a get ~:0; a get ~:1                    | hit #1025
         get k                 | a get k; a get ~:0; a get ~:1 = down             | down
         touch k 9             | a gat 9 k; a touch ~:0 9; a touch ~:1 9          | ok
         append k 0 0 1/y      | a gets k | error ~ chunked value
         add k 0 0 1025/#1025  | a set ~; a set ~; a gets k; a add k ~
                               | a delete ~:0; a delete ~:1                       | notstored
         delete k              | a gets k; a delete k; a delete ~:0; a delete ~:1 | ok",
    );
}

#[test]
fn a_value_with_a_wrong_piece_is_a_miss_and_is_removed() {
    play(
        "chunk { a, size = 1024 }",
        "set k 0 0 1025/#1025 | a set ~; a set ~; a gets k; a set k ~ | ok
         get k                | a get k; a get ~:0; a get ~:1 = hit y
                              | a gets k; a md k C~; a delete ~:0; a delete ~:1
                              | a get k                               | miss",
    );
}

#[test]
fn a_set_that_fails_takes_the_old_value_with_it() {
    play(
        "chunk { a, size = 1024, max = 4096 }",
        "set k 0 0 4097/#4097 | a delete k                             | error ~ too large ~
         set k 0 0 1025/#1025 | a set ~; a set ~ = timeout
                              | a delete k; a delete ~:0; a delete ~:1 | timeout",
    );
}

#[test]
fn a_small_value_is_stored_as_it_is() {
    play(
        "chunk { a, size = 1024 }",
        "set k 0 0 1024/#1024      | a set k 0 0 1024/#1024                             | ok
         append k 0 0 1/y          | a gets k; a ms k 1 ~ C~ MA/y = exists
                                   | a gets k; a ms k 1 ~ C~ MA/y                       | ok
         invalidate k              | a invalidate k                                     | ok
         plan get k                | a get k = hit x | accepted chunk
         plan set k 0 0 1/x        | a set k 0 0 1/x | plain chunk
         plan set k 0 0 1025/#1025 |  | call chunk
         plan delete k             |  | call chunk",
    );
}
