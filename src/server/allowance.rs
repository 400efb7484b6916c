//! Keeps a worker's clients from asking for more large values at once than a server sends in a moment.
//!
//! Everyone's replies come down the same connections, and a value that its client has no room for
//! was read in vain. So reads that may be large *borrow* their expected bytes, and their clients
//! wait in line while too many are out.

use std::cell::Cell;
use std::task::Waker;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::turns::Line;

const BYTES: usize = 8 << 20;
/// For the values of a new client. It shrinks while clients wait and their values turn out small.
const FIRST_GUESS: usize = 256 << 10;
/// A guess that has not changed for this long is forgotten.
const GUESS_LIFE: Duration = Duration::from_secs(1);
/// While clients wait, loans are written off this often, so that a slow server cannot hold them up.
const LAPSE: Duration = Duration::from_millis(25);

/// What is known of a client's values.
#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Small,
    Unknown,
    About(usize),
}

/// What one client has borrowed.
#[derive(Default)]
pub struct Loan {
    requests: usize,
    bytes: usize,
    is_guessed: bool,
    /// The allowance's count when it was taken.
    lapses: u32,
}

impl Loan {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.requests > 0
    }
}

#[derive(Default)]
pub struct Allowance {
    lent: Cell<usize>,
    lapses: Cell<u32>,
    guess: Cell<Option<(usize, Instant)>>,
    line: Line,
    has_changed: Notify,
}

impl Allowance {
    /// How many more requests the client may start. With none, its task is woken in its turn.
    pub fn ask(&self, client: u64, size: Size, task: &Waker) -> usize {
        if self.has_bytes() && self.line.is_next(client) {
            // Half at most, so that a client whose values are not known yet soon has to ask again.
            (BYTES / 2).min(BYTES - self.lent.get()).div_ceil(self.bytes_each(size).max(1))
        } else {
            self.line.join(client, task);
            self.has_changed.notify_one();
            0
        }
    }

    /// Brings a loan up to date: `unanswered` of the earlier requests are left, and `started` are new.
    pub fn settle(&self, loan: &mut Loan, size: Size, unanswered: usize, started: usize) {
        let lapses = self.lapses.get();
        let (requests, owed) =
            if loan.lapses == lapses { (loan.requests, loan.bytes) } else { (0, 0) };
        match size {
            _ if !loan.is_guessed => {}
            Size::Small if !self.line.is_empty() => self.set_guess(self.guess() / 2),
            Size::About(bytes) => self.set_guess(bytes.max(self.guess())),
            _ => {}
        }
        let requests = if size == Size::Small { 0 } else { requests.min(unanswered) + started };
        let bytes = requests * self.bytes_each(size);
        *loan = Loan { requests, bytes, is_guessed: size == Size::Unknown && requests > 0, lapses };
        self.lent.update(|lent| lent + bytes - owed);
        if bytes < owed && !self.line.is_empty() {
            self.has_changed.notify_one();
        }
    }

    fn bytes_each(&self, size: Size) -> usize {
        match size {
            Size::Small => 0,
            Size::Unknown => self.guess(),
            Size::About(bytes) => bytes,
        }
    }

    fn guess(&self) -> usize {
        let recent = self.guess.get().filter(|(_, made)| made.elapsed() < GUESS_LIFE);
        recent.map_or(FIRST_GUESS, |(bytes, _)| bytes)
    }

    fn set_guess(&self, bytes: usize) {
        self.guess.set(Some((bytes.max(1), Instant::now())));
    }

    fn has_bytes(&self) -> bool {
        self.lent.get() < BYTES
    }

    fn lapse(&self) {
        self.lent.set(0);
        self.lapses.update(|lapses| lapses.wrapping_add(1));
        self.set_guess(self.guess() / 4);
    }

    /// Moves the line for ever.
    pub async fn deal(&self) {
        loop {
            self.has_changed.notified().await;
            let mut next_lapse = Instant::now() + LAPSE;
            while !self.line.is_empty() {
                if Instant::now() >= next_lapse {
                    self.lapse();
                    next_lapse = Instant::now() + LAPSE;
                }
                self.line.call_while(|| self.has_bytes()).await;
                if !self.line.is_empty() {
                    let _ = timeout_at(next_lapse, self.has_changed.notified()).await;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::rc::Rc;
    use std::task::Poll;

    use futures_util::future::try_join_all;
    use tokio::task::spawn_local;
    use tokio::time::sleep;

    use super::*;

    const LARGE: Size = Size::About(1 << 20);

    /// 300 new clients ask for 50 values each, which come after `delay` and turn out as `size`.
    /// Returns the most that were ever under way, and how long it all took.
    fn crowd(size: Size, delay: Duration) -> (usize, Duration) {
        type Shared = Rc<(Allowance, Cell<usize>, Cell<usize>)>;
        let client = move |number, shared: Shared| async move {
            let (allowance, under_way, most) = &*shared;
            let (mut loan, mut known, mut left) = (Loan::default(), Size::Unknown, 50);
            while left > 0 {
                let asking = poll_fn(|cx| match allowance.ask(number, known, cx.waker()) {
                    0 => Poll::Pending,
                    allowed => Poll::Ready(allowed.min(left)),
                });
                let started = if known == Size::Small { left } else { asking.await };
                allowance.settle(&mut loan, known, 0, started);
                under_way.update(|count| count + started);
                most.update(|most| most.max(under_way.get()));
                sleep(delay).await;
                under_way.update(|count| count - started);
                (known, left) = (size, left - started);
                allowance.settle(&mut loan, known, 0, 0);
            }
        };
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build_local(Default::default());
        runtime.unwrap().block_on(async {
            let (began, shared) = (Instant::now(), Shared::default());
            let dealer = shared.clone();
            spawn_local(async move { dealer.0.deal().await });
            let clients = (0..300).map(|number| spawn_local(client(number, shared.clone())));
            try_join_all(clients).await.unwrap();
            assert_eq!(shared.0.lent.get(), 0);
            (shared.2.get(), began.elapsed())
        })
    }

    #[test]
    fn a_crowd_has_few_large_values_under_way() {
        assert!(crowd(LARGE, Duration::from_millis(3)).0 <= 48);
    }

    #[test]
    fn a_crowd_with_small_values_is_soon_let_go() {
        assert!(crowd(Size::Small, Duration::from_millis(1)).1 <= LAPSE);
    }

    #[test]
    fn a_silent_server_does_not_hold_up_the_line() {
        let delay = Duration::from_secs(10);
        assert!(crowd(Size::Small, delay).1 <= 2 * delay + 10 * LAPSE);
    }
}
