//! Who runs when. The clock is paused, and each piece of work says how long it took.

use std::cell::RefCell;
use std::future::poll_fn;

use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::*;

const TICK: Duration = Duration::from_millis(4);
/// The rings in a call that runs into the default `lua_time`.
const LOOP: u32 = 7;

#[derive(Clone, Default)]
struct Rig {
    turns: Rc<Turns>,
    /// The client of each piece of work, in the order that they ran.
    ran: Rc<RefCell<Vec<u64>>>,
}

impl Rig {
    fn play(script: impl AsyncFnOnce(Self)) {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).event_interval(u32::MAX);
        builder.build_local(Default::default()).unwrap().block_on(async {
            let rig = Self::default();
            spawn_local(rig.turns.heavy.clone().deal());
            spawn_local(rig.turns.scripts.clone().deal(TICK));
            yield_now().await;
            timeout(Duration::from_secs(600), script(rig)).await.unwrap();
        });
    }

    fn work(&self, client: u64, took: Duration) -> JoinHandle<()> {
        let (lane, ran) = (self.turns.heavy.clone(), self.ran.clone());
        spawn_local(poll_fn(move |cx| {
            lane.poll(client, cx, |_| {
                ran.borrow_mut().push(client);
                lane.charge(took);
                Poll::Ready(())
            })
        }))
    }

    fn call(&self, client: u64, rings: u32) -> JoinHandle<()> {
        let (scripts, ran) = (self.turns.scripts.clone(), self.ran.clone());
        spawn_local(async move {
            scripts.wait(client).await;
            ran.borrow_mut().push(client);
            scripts.note(client, rings);
        })
    }

    fn count(&self, is_counted: impl Fn(u64) -> bool) -> usize {
        self.ran.borrow().iter().filter(|client| is_counted(**client)).count()
    }

    /// Waits for so many pieces of work, and returns the most that ran between two looks.
    async fn most_between_looks(&self, all: usize) -> usize {
        let (rig, mut most, mut before) = (self.clone(), 0, 0);
        let looking = spawn_local(async move {
            while before < all {
                yield_now().await;
                let now = rig.count(|_| true);
                (most, before) = (most.max(now - before), now);
            }
            most
        });
        looking.await.unwrap()
    }
}

#[test]
fn a_slice_ends_with_a_look_and_turns_go_round_the_clients() {
    Rig::play(async |rig| {
        for client in 0..3 {
            (0..100).for_each(|_| drop(rig.work(client, SLICE / 4)));
        }
        // The first look comes after the first slice and may see the second too.
        assert!(rig.most_between_looks(300).await <= 8);
        let early = &rig.ran.borrow()[..40];
        assert!((0..3).all(|client| early.iter().filter(|it| **it == client).count() >= 12));
    });
}

#[test]
fn many_brief_functions_end_a_slice_too() {
    Rig::play(async |rig| {
        (0..100).for_each(|client| drop(rig.call(client, 1)));
        assert!(rig.most_between_looks(100).await <= 4);
        assert!(rig.ran.borrow().is_sorted());
    });
}

#[test]
fn a_quick_function_waits_for_one_slow_function_at_most() {
    for (clients, calls) in [(1, 200), (50, 4), (200, 1)] {
        Rig::play(async |rig| {
            for client in 1..=clients {
                (0..calls).for_each(|_| drop(rig.call(client, LOOP)));
            }
            let slow_calls = || rig.count(|client| client > 0);
            while slow_calls() < 200 {
                let before = slow_calls();
                rig.call(0, 0).await.unwrap();
                let later = rig.ran.borrow().iter().rev().take_while(|it| **it > 0).count();
                assert!(slow_calls() - later <= before + 1, "{clients} clients, after {before}");
                sleep(Duration::from_millis(5)).await;
            }
        });
    }
}

#[test]
fn a_slow_function_is_followed_by_a_rest() {
    Rig::play(async |rig| {
        let began = Instant::now();
        for call in [(); 11].map(|()| rig.call(0, LOOP)) {
            call.await.unwrap();
        }
        assert!(began.elapsed() >= 10 * TICK * LOOP / 2);
    });
}

#[test]
fn work_that_is_given_up_holds_nobody_back() {
    Rig::play(async |rig| {
        let [_, second, third] = [1, 2, 3].map(|client| rig.work(client, SLICE));
        second.abort();
        third.await.unwrap();
        assert_eq!(*rig.ran.borrow(), [1, 3]);
    });
}
