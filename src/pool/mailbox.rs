//! Where replies are left for the task that asked.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use crate::protocol::Reply;

#[derive(Default)]
pub struct Mailbox {
    /// Each reply comes with the number that its request was sent under.
    replies: RefCell<Vec<(u32, Reply)>>,
    /// Reads that are overdue, each with the mailbox that its reply goes to instead.
    overdue: RefCell<Vec<(u32, Rc<Self>)>>,
    waker: Cell<Option<Waker>>,
}

impl Mailbox {
    #[inline]
    pub fn post(&self, number: u32, reply: Reply) {
        self.replies.borrow_mut().push((number, reply));
        self.wake();
    }

    pub(super) fn post_overdue(&self, number: u32, instead: Rc<Self>) {
        self.overdue.borrow_mut().push((number, instead));
        self.wake();
    }

    #[inline]
    pub fn take_overdue(&self) -> Option<(u32, Rc<Self>)> {
        self.overdue.borrow_mut().pop()
    }

    #[inline]
    pub fn wake(&self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// Asks to be woken by the next reply.
    #[inline]
    pub fn listen(&self, waker: &Waker) {
        let known = self.waker.take().filter(|known| known.will_wake(waker));
        self.waker.set(Some(known.unwrap_or_else(|| waker.clone())));
    }

    /// The posted replies, if there are any.
    #[inline]
    pub fn take(&self) -> Option<Vec<(u32, Reply)>> {
        let mut replies = self.replies.borrow_mut();
        (!replies.is_empty()).then(|| std::mem::take(&mut *replies))
    }

    /// Gives back the emptied list, so that its memory serves again.
    #[inline]
    pub fn reuse(&self, mut list: Vec<(u32, Reply)>) {
        let mut replies = self.replies.borrow_mut();
        list.append(&mut replies);
        *replies = list;
    }

    /// Waits for any one reply.
    pub async fn next(&self) -> (u32, Reply) {
        poll_fn(|cx| match self.replies.borrow_mut().pop() {
            Some(reply) => Poll::Ready(reply),
            None => {
                self.listen(cx.waker());
                Poll::Pending
            }
        })
        .await
    }
}
