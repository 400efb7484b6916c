use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::*;
use crate::buffer::Bytes;
use crate::protocol::Command;
use crate::store::{Item, Settings};

/// Has the value `old` for the first key that it is asked about, and brings it when told to.
struct OneItem(Arc<Store>, Mutex<Option<oneshot::Receiver<()>>>);

impl Tier for OneItem {
    fn fetch(&self, request: &Request) -> Option<Later> {
        let (store, key, told) = (self.0.clone(), request.key.clone(), self.1.lock().take()?);
        Some(Box::pin(async move {
            told.await.unwrap();
            store.entry(&key, 2).put(&Item::default(), &[b"old"]);
        }))
    }
}

#[test]
fn a_lookup_that_answers_later_keeps_its_key_s_order_and_delays_no_other() {
    let store = Arc::new(Store::with_seed(Settings::default(), 1).unwrap());
    let (tell, told) = oneshot::channel();
    let tier = Box::new(OneItem(store.clone(), Mutex::new(Some(told))));
    let embedded = Embedded { store, tier: Some(tier), unplugged: AtomicBool::new(false) };
    let clock = Clock::starting_at(Duration::ZERO);
    let (local, mailbox) = (Local::new(embedded.into(), clock), Rc::<Mailbox>::default());
    let get = |key: &[u8]| Request::new(Command::Get, Key::new(key));
    let set = Request::store(Command::Set, Key::new(b"k"), Bytes::copy(b"new"), 0, 0);
    tokio::runtime::LocalRuntime::new().unwrap().block_on(async {
        for (number, request) in (0..).zip([get(b"k"), set, get(b"k")]) {
            assert_eq!(local.send(&request, &mailbox, number, clock.now()), None);
        }
        assert_eq!(local.send(&get(b"other"), &mailbox, 3, clock.now()), Some(Reply::miss()));
        tell.send(()).unwrap();
        let mut replies = [mailbox.next().await, mailbox.next().await, mailbox.next().await];
        replies.sort_by_key(|(number, _)| *number);
        assert_eq!(replies.each_ref().map(|(_, reply)| reply.data()), [&b"old"[..], b"", b"new"]);
        assert_eq!(local.send(&get(b"k"), &mailbox, 4, clock.now()).unwrap().data(), b"new");
    });
}
