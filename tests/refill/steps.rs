//! Moving to a new pool by steps, with the `percent` of `route.warm`.

use crate::rig::*;
use crate::support::{Proxy, addresses};

const KEYS: usize = 400;

#[test]
fn each_step_moves_its_share_and_no_step_back_serves_a_stale_value() {
    let servers = servers::<2>();
    let [old, new] = [&servers[..1], &servers[1..]].map(addresses);
    let toml = format!("[pools.old]\nservers = {old}\n[pools.new]\nservers = {new}\n");
    let toml = toml.replace("servers =", "timeout = \"10s\"\nservers =");
    let routes =
        |it| format!("return route.warm {{ pools.new, from = pools.old, percent = {it} }}");
    // The second is always a step behind.
    let proxies = [(); 2].map(|()| Proxy::start(&toml, &routes(0)));
    let (mut before, mut latest) = (0, vec![None; KEYS]);
    for (step, percent) in [0, 25, 100, 25, 0, 60, 0].into_iter().enumerate() {
        reload(&proxies[0], "routes.lua", &routes(percent));
        reload(&proxies[1], "routes.lua", &routes(std::mem::replace(&mut before, percent)));
        let assert_latest = |latest: &[Option<String>]| {
            for mut client in proxies.iter().map(Proxy::client) {
                assert_eq!(Vec::from_iter((0..KEYS).map(|it| client.get(&key(it)))), latest);
            }
        };
        assert_latest(&latest);
        let (mut client, mut on_new) = (proxies[0].client(), 0);
        for (number, latest) in latest.iter_mut().enumerate() {
            assert_eq!(client.set(&key(number), step.to_string()), "STORED");
            *latest = Some(step.to_string());
        }
        let mut direct = servers[1].client();
        (0..KEYS).for_each(|it| on_new += usize::from(direct.get(&key(it)) == latest[it]));
        assert!((100 * on_new / KEYS).abs_diff(percent) <= percent.min(7), "{on_new}, {percent}%");
        for number in (step..KEYS).step_by(7) {
            assert_eq!(client.ask(&format!("delete {}", key(number))), "DELETED");
            latest[number] = None;
        }
        assert_latest(&latest);
    }
}
