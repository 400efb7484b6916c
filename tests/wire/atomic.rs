//! Clients on different workers race for one key of the embedded store.

use std::sync::Barrier;

use crate::setup::{EMBEDDED, check};
use crate::support::{Client, Proxy, wait_until};

const CLIENTS: usize = 64;
const ROUNDS: usize = 200;

fn start() -> Proxy {
    Proxy::start(&format!("threads = 4\n{EMBEDDED}"), "")
}

/// Runs all the clients at once and returns what each came to.
fn race<T: Send>(proxy: &Proxy, run: impl Fn(usize, &mut Client) -> T + Sync) -> Vec<T> {
    let clients = Vec::from_iter((0..CLIENTS).map(|_| proxy.client()));
    let (gate, run) = (&Barrier::new(CLIENTS), &run);
    std::thread::scope(|scope| {
        let racers = clients.into_iter().enumerate().map(|(id, mut client)| {
            scope.spawn(move || {
                gate.wait();
                run(id, &mut client)
            })
        });
        Vec::from_iter(racers).into_iter().map(|racer| racer.join().unwrap()).collect()
    })
}

/// Sends every client's command for each round's key, and returns each round's one winner.
#[track_caller]
fn winners(
    proxy: &Proxy,
    command: impl Fn(usize, usize) -> String + Sync,
    won: &str,
    lost: &str,
) -> Vec<usize> {
    let replies = race(proxy, |id, client| {
        client.send((0..ROUNDS).map(|round| command(id, round) + "\r\n").collect::<String>());
        Vec::from_iter((0..ROUNDS).map(|_| client.line()))
    });
    let winner = |round: usize| {
        let those =
            |reply: &str| Vec::from_iter((0..CLIENTS).filter(|&id| replies[id][round] == reply));
        assert_eq!((those(won).len(), those(lost).len()), (1, CLIENTS - 1), "round {round}");
        those(won)[0]
    };
    (0..ROUNDS).map(winner).collect()
}

#[test]
fn a_thousand_units_of_stock_have_a_thousand_winners() {
    let proxy = start();
    assert_eq!(proxy.client().set("sold", "0"), "STORED");
    let tickets = race(&proxy, |_, client| {
        client.send("incr sold 1\r\n".repeat(100));
        Vec::from_iter((0..100).map(|_| client.line().parse::<usize>().unwrap()))
    });
    let mut tickets = tickets.concat();
    assert_eq!(tickets.iter().filter(|&&ticket| ticket <= 1000).count(), 1000);
    tickets.sort();
    assert!(tickets.into_iter().eq(1..=CLIENTS * 100));
}

#[test]
fn add_grants_a_lock_to_one_and_delete_frees_it_once() {
    let proxy = start();
    let add = |id, round| format!("add lock{round} 0 0 2\r\n{id:02}");
    let mut client = proxy.client();
    for (round, id) in winners(&proxy, add, "STORED", "NOT_STORED").into_iter().enumerate() {
        assert_eq!(client.get(&format!("lock{round}")), Some(format!("{id:02}")));
    }
    winners(&proxy, |_, round| format!("delete lock{round}"), "DELETED", "NOT_FOUND");
}

#[test]
fn cas_loops_lose_no_update() {
    let proxy = start();
    assert_eq!(proxy.client().set("total", "0"), "STORED");
    let attempt = |client: &mut Client| {
        let token = client.ask("mg total v c").rsplit_once(" c").unwrap().1.to_owned();
        let next = (client.line().parse::<usize>().unwrap() + 1).to_string();
        client.ask(&format!("cas total 0 0 {} {token}\r\n{next}", next.len()))
    };
    race(&proxy, |_, client| {
        let replies = std::iter::repeat_with(|| attempt(client)).filter(|reply| reply != "EXISTS");
        replies.take(10).for_each(|reply| assert_eq!(reply, "STORED"));
    });
    assert_eq!(proxy.client().get("total"), Some((CLIENTS * 10).to_string()));
}

#[test]
fn appends_and_created_counters_lose_no_update() {
    let proxy = start();
    assert_eq!(proxy.client().set("log", ""), "STORED");
    race(&proxy, |id, client| {
        check(client, &[(&format!("ms log 3 MA q|{id:02},|ma n N0 J1 q|").repeat(50), "")])
    });
    let log = proxy.client().get("log").unwrap();
    assert!((0..CLIENTS).all(|id| log.matches(&format!("{id:02},")).count() == 50));
    assert_eq!(proxy.client().get("n"), Some((CLIENTS * 50).to_string()));
}

#[test]
fn a_missing_stale_or_expiring_item_has_one_winner() {
    let proxy = start();
    let prepare = |command: fn(usize) -> String| {
        check(&mut proxy.client(), &[(&(0..ROUNDS).map(command).collect::<String>(), "")]);
    };
    winners(&proxy, |_, round| format!("mg k{round} N1000"), "HD W", "HD Z");
    prepare(|round| format!("md k{round} I q|"));
    winners(&proxy, |_, round| format!("mg k{round}"), "HD X W", "HD Z X");
    prepare(|round| format!("ms k{round} 1 T1000 q|v|"));
    winners(&proxy, |_, round| format!("mg k{round} R2000"), "HD W", "HD Z");
}

#[test]
fn a_delayed_flush_takes_all_earlier_items_at_one_moment() {
    let proxy = start();
    let mut client = proxy.client();
    let keys = Vec::from_iter((0..100).map(|n| format!("k{n}")));
    keys.iter().for_each(|key| assert_eq!(client.set(key, "v"), "STORED"));
    check(&mut client, &[("flush_all 1000|mg k0|", "OK|HD|"), ("flush_all 2|", "OK|")]);
    race(&proxy, |id, client| {
        wait_until("the flush comes", || client.get(&keys[id]).is_none());
        client.send(format!("get {}\r\n", keys.join(" ")));
        assert_eq!(client.values(), Ok(Vec::new()));
        assert_eq!(client.set(&format!("later{id}"), "v"), "STORED");
    });
    assert!((0..CLIENTS).all(|id| client.get(&format!("later{id}")).is_some()));
}
