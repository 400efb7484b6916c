use super::lines::MOST_LINES;
use super::sample::STEP;
use super::tally::{MOST_ROWS, prefix_of};
use super::*;

/// Passes a hit through the tap, and returns whether it had to be described.
fn hit(tap: &Tap, key: &str, size: usize) -> bool {
    let (at, key, mut was_described) = (Time(1), &Key::new(key.as_bytes()), false);
    let Some(tap) = tap.open(None, at) else { return false };
    tap.pass(size, Outcome::Hit, 7, || {
        was_described = true;
        Finished {
            at,
            client: None,
            listener: "",
            command: Command::Get,
            key,
            size,
            route: None,
            server: None,
            outcome: Outcome::Hit,
            cause: None,
            micros: 7,
        }
    });
    was_described
}

#[test]
fn it_is_open_only_while_somebody_watches_and_few_may() {
    let meters = Meters::default();
    let (tap, add) = (Tap::new(&meters, 1), || meters.watchers.add(Watcher::Lines(Arc::default())));
    assert!(tap.open(None, Time(1)).is_none());
    let watching = Vec::from_iter(std::iter::from_fn(add).take(100));
    assert_eq!(watching.len(), MOST_WATCHERS);
    assert!(hit(&tap, "k", 1));
    drop(watching);
    assert!(!hit(&tap, "k", 1) && tap.open(None, Time(1)).is_none());
    assert!(add().is_some());
}

#[test]
fn a_full_queue_counts_what_it_drops() {
    let (meters, lines) = (Meters::default(), Lines::new(Filter::default()));
    let (tap, _watching) =
        (Tap::new(&meters, 1), meters.watchers.add(Watcher::Lines(lines.clone())));
    for (sent, kept, lost) in [(MOST_LINES + 9, MOST_LINES, 9), (3, 3, 0)] {
        (0..sent).for_each(|_| _ = hit(&tap, "k", 1));
        let taken = lines.take();
        assert_eq!((taken.0.len(), taken.1), (kept, lost));
    }
}

#[test]
fn a_flood_is_sampled_and_still_shows_its_hot_key_and_its_one_huge_value() {
    const FLOOD: u64 = 300_000;
    for seed in 0..3 {
        let (meters, tallies) = (Meters::default(), Arc::<Tallies>::default());
        let _watching = meters.watchers.add(Watcher::Tallies(tallies.clone()));
        let tap = Tap::new(&meters, seed);
        let described = (0..FLOOD).filter(|number| match number {
            250_001 => hit(&tap, "huge", 900),
            _ if number % 32 == 0 => hit(&tap, "hot", 100),
            _ => hit(&tap, &format!("cold:{number}"), 100),
        });
        assert!(described.count() < 10 * STEP as usize);
        let tally = tallies.take();
        assert!(tally.total.requests.abs_diff(FLOOD) < FLOOD / 100);
        assert_eq!((&tally.largest[0].key[..], tally.largest[0].size), (&b"huge"[..], 900));
        let keys = tally.keys.ranked(|it| it.requests);
        assert!(keys.len() < MOST_ROWS && keys[0].0 == b"hot");
        assert!(keys[0].1.requests.abs_diff(FLOOD / 32) < FLOOD / 64, "{}", keys[0].1.requests);
    }
}

#[test]
fn a_prefix_ends_at_a_colon_or_else_at_another_mark() {
    let cases = [("a_b:c:d", "a_b:"), ("a_b-c", "a_"), ("/a/b", "/a/"), ("ab", ""), ("", "")];
    for (key, prefix) in cases {
        assert_eq!(prefix_of(key.as_bytes()), prefix.as_bytes());
    }
}
