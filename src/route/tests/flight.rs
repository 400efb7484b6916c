use futures_util::FutureExt;

use crate::route::flight::{Flights, Lead, Role};

fn lead<'a>(flights: &'a Flights<u8>, key: &'a [u8]) -> Lead<'a, u8> {
    let Some(Role::Leader(lead)) = flights.join(key).now_or_never() else { panic!("it follows") };
    lead
}

#[test]
fn followers_get_what_the_leader_shares_or_nothing_if_it_goes() {
    let flights = Flights::default();
    for shared in [Some(7), None] {
        let (mut leader, _other_key) = (lead(&flights, b"k"), lead(&flights, b"j"));
        let mut followers = [(); 2].map(|()| Box::pin(flights.join(b"k")));
        assert!(followers.iter_mut().all(|it| it.now_or_never().is_none()));
        if shared.is_some() {
            leader.share(|| shared);
        }
        drop(leader);
        for follower in followers {
            assert!(matches!(follower.now_or_never(), Some(Role::Follower(it)) if it == shared));
        }
    }
}

#[test]
fn a_leader_that_has_shared_does_not_end_the_next_flight() {
    let flights = Flights::default();
    let mut first = lead(&flights, b"k");
    first.share(|| panic!("nobody has joined, so there is nothing to find"));
    let _second = lead(&flights, b"k");
    drop(first);
    assert!(flights.join(b"k").now_or_never().is_none());
}
