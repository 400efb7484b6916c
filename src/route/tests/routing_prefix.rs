use super::rig::play;

const MAP: &str =
    r#"["/west/main/"] = a, ["/west/also/"] = a, ["/east/main/"] = b, ["/east/fallback/"] = c"#;

fn tree(options: &str) -> String {
    format!("routing_prefix({{ {MAP} }}, {{ default = '/west/main/', {options} }})")
}

#[test]
fn the_prefix_picks_the_child_and_is_taken_off() {
    play(
        &tree(""),
        "get k                   | a get k        | miss
         get ^east^k             | a get ^east^k  | miss
         get ^east^main^k        | b get k        | miss
         get ^east^main^^x^y^k   | b get ^x^y^k   | miss
         get ^east^other^k       | c get k        | miss
         get ^west^other^k       |                | ~no route~
         get ^^^k                |                | ~no route~
         invalidate /east/main/k | b invalidate k | miss",
    );
    play(
        &tree("unknown_to_default = true, keep = true"),
        "get ^west^other^k | a get ^west^other^k | miss
         get ^east^other^k | c get ^east^other^k | miss
         delete ^n*^*^k    | a delete ^n*^*^k    | miss",
    );
}

#[test]
fn a_glob_broadcasts_with_the_default_first() {
    play(
        &tree(""),
        "delete ^*^*^k         | a delete k; c delete k; b delete k | miss
         delete ^*^main^k      | a delete k; b delete k             | miss
         delete ^e*s*^m**n^k   | b delete k                         | miss
         delete ^east^x*^k     |                                    | ~no route~
         delete ^*main^*^k     |                                    | ~no route~
         get ^*^*^k            | a get k                            | miss
         invalidate /*/main/k  | a invalidate k; b invalidate k     | miss",
    );
}

#[test]
fn children_that_lead_to_one_place_get_a_command_once() {
    play(
        "routing_prefix({ ['/a/x/'] = a, ['/b/x/'] = route.command({ set = b }, a) }, { default = '/a/x/' })",
        "incr ^*^x^k 1      | a incr k 1                          | miss
         set ^*^x^k 0 0 1/x | a set ~; b set ~ = down; b owe k    | ok",
    );
}

#[test]
fn plans() {
    play(
        &tree(""),
        "plan get k            | a get k    | plain a
         plan get ^*^*^k       | a get k    | plain routing_prefix
         plan delete ^west^*^k | a delete k | plain routing_prefix
         plan delete ^*^*^k    |            | call routing_prefix
         plan get ^x^y^k       |            | call routing_prefix",
    );
}

#[test]
fn other_routes_can_look_past_a_prefix() {
    play(
        "prefix({ s = route.rewrite { a, strip_routing_prefix = true } }, b, { skip_routing_prefix = true })",
        "get ^x^y^sk | a get sk      | miss
         get sk      | a get sk      | miss
         get ^s^y^k  | b get ^s^y^k  | miss",
    );
}
