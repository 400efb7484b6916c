use super::rig::Rig;

#[test]
fn a_token_from_one_server_fails_on_another() {
    let rig = Rig::new("prefix { a = a, b = b }");
    let [of_a, of_b] = ["a", "b"].map(|key| {
        rig.ask(&format!("set {key} 0 0 1/x"));
        rig.ask(&format!("gets {key}")).1.cas
    });
    rig.play(&format!(
        "cas b 0 0 1 {of_a}/y | b cas ~ | exists
         cas b 0 0 1 {of_b}/y | b cas ~ | ok"
    ));
}

#[test]
fn the_right_to_recompute_is_left_for_one_client_through_any_two_routes() {
    const ROUTES: [&str; 10] = [
        "near { %, cache = cache }",
        "lease { %, refresh = '5s' }",
        "chunk { % }",
        "namespace { % }",
        "rewrite { %, prepend = 'p:' }",
        "failover { %, b, on_miss = true }",
        "replicate { %, b }",
        "replicate { %, c, repair = true }",
        "warm { %, from = b }",
        "warm { c, from = % }",
    ];
    for (outer, inner) in ROUTES.iter().flat_map(|outer| ROUTES.map(|inner| (outer, inner))) {
        let tree = outer.replace('%', &format!("route.{}", inner.replace('%', "a")));
        let rig = Rig::new(&tree);
        for command in ["set n:k 0 0 1/1", "get n:k", "md n:k I", "get n:k", "gets n:k"] {
            let reply = rig.ask(command).1;
            assert!(reply.is_ok() && !reply.won, "{command} through {tree}: {reply:?}");
        }
        let wins = ["mg n:k v"; 2].map(|command| rig.ask(command).1.won);
        assert_eq!(wins, [true, false], "{tree}");
    }
}
