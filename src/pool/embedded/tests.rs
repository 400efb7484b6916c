use super::*;
use crate::buffer::Bytes;
use crate::store::Item;
use crate::store::tests::fake::{Fake, moment, settings};

/// A store whose key `k` has the value `old`, on a disk that has nothing in the page cache.
fn cold(test: impl AsyncFnOnce(&Fake, &Store, &dyn Fn(u32, &Request) -> Option<Reply>, &Mailbox)) {
    let (fake, settings) = (Fake::default(), settings(1 << 20, Some(1 << 20)));
    let first = fake.store(settings.clone(), moment(0, 2));
    first.entry(b"k", 2).put(&Item::default(), &[b"old"]);
    assert!(first.save(|| moment(0, 2)));
    let store = Arc::new(fake.store(settings, moment(0, 2)));
    fake.contents.lock().is_cold = true;
    let embedded = Embedded { store: store.clone(), unplugged: AtomicBool::new(false) };
    let clock = Clock::starting_at(std::time::Duration::ZERO);
    let (local, mailbox) = (Local::new(embedded.into(), clock), Rc::<Mailbox>::default());
    let send = |number, request: &Request| local.send(request, &mailbox, number, clock.now());
    tokio::runtime::LocalRuntime::new().unwrap().block_on(test(&fake, &store, &send, &mailbox));
}

fn get(key: &[u8]) -> Request {
    Request::new(Command::Get, Key::new(key))
}

fn set() -> Request {
    Request::store(Command::Set, Key::new(b"k"), Bytes::copy(b"new"), 0, 0)
}

#[test]
fn a_read_from_the_disk_keeps_its_key_s_order_and_delays_no_other() {
    cold(async |_, store, send, mailbox| {
        for (number, request) in (0..).zip([get(b"k"), set(), get(b"k")]) {
            assert_eq!(send(number, &request), None);
        }
        assert_eq!(send(3, &get(b"other")), Some(Reply::miss()));
        let (number, reply) = mailbox.next().await;
        assert_eq!((number, reply.data()), (0, &b"old"[..]));
        // No reply may show the new value while a kill could bring back the old one.
        assert!(mailbox.take().is_none());
        store.commit(moment(0, 2));
        let mut replies = [mailbox.next().await, mailbox.next().await];
        replies.sort_by_key(|(number, _)| *number);
        assert_eq!(replies.each_ref().map(|(_, reply)| reply.data()), [&b""[..], b"new"]);
        assert_eq!(send(4, &get(b"k")).unwrap().data(), b"new");
    });
}

#[test]
#[expect(clippy::await_holding_lock, reason = "that is what stalls the disk")]
fn a_stuck_disk_is_given_up_and_its_requests_are_answered() {
    for (request, expected) in [(get(b"k"), Reply::miss().status), (set(), Reply::default().status)]
    {
        cold(async |fake, store, send, mailbox| {
            let _stuck = fake.device.lock();
            assert_eq!(send(0, &request), None);
            assert_eq!(mailbox.next().await.1.status, expected);
            assert!(!store.stats().disk.unwrap().is_up);
            assert!(send(1, &set()).unwrap().is_ok());
        });
    }
}
