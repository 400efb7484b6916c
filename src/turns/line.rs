//! A queue of clients. Each has one place in it, however many of its tasks wait.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker};

use foldhash::HashMap;

#[derive(Default)]
pub struct Line {
    order: RefCell<VecDeque<u64>>,
    /// A client's first task is kept apart, so that the plain path allocates nothing.
    tasks: RefCell<HashMap<u64, (Waker, Vec<Waker>)>>,
    called: Cell<Option<u64>>,
}

impl Line {
    pub fn join(&self, client: u64, task: &Waker) {
        let mut tasks = self.tasks.borrow_mut();
        let (first, others) = tasks.entry(client).or_insert_with(|| {
            self.order.borrow_mut().push_back(client);
            (task.clone(), Vec::new())
        });
        if !others.last().unwrap_or(first).will_wake(task) {
            others.push(task.clone());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.order.borrow().is_empty()
    }

    /// Whether the client would go ahead of nobody.
    pub fn is_next(&self, client: u64) -> bool {
        self.is_empty() || self.called.get() == Some(client)
    }

    /// Clients are numbered in the order that they connected.
    pub fn put_oldest_first(&self) {
        self.order.borrow_mut().make_contiguous().sort_unstable();
    }

    pub fn first(&self) -> Option<u64> {
        self.order.borrow().front().copied()
    }

    /// Wakes the first client's tasks, and returns once they have run. One that still cannot go on
    /// joins again, at the back.
    pub async fn call_next(&self) {
        let Some(client) = self.order.borrow_mut().pop_front() else { return };
        if let Some((first, others)) = self.tasks.borrow_mut().remove(&client) {
            std::iter::once(first).chain(others).for_each(Waker::wake);
        }
        self.called.set(Some(client));
        step_back().await;
        self.called.set(None);
    }

    pub async fn call_while(&self, is_open: impl Fn() -> bool) {
        while !self.is_empty() && is_open() {
            self.call_next().await;
        }
    }
}

/// Lets the tasks that are ready run, without a look at the sockets.
async fn step_back() {
    let mut has_waited = false;
    poll_fn(|cx| match std::mem::replace(&mut has_waited, true) {
        true => Poll::Ready(()),
        false => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await
}
