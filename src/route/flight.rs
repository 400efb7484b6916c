//! Lets concurrent requests, on any worker, share one piece of work.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::sync::watch;

pub struct Flights<T>(Mutex<BTreeMap<Vec<u8>, watch::Receiver<Option<T>>>>);

pub enum Role<'a, T> {
    /// Nobody else is at it: do the work and tell the others.
    Leader(Lead<'a, T>),
    /// What the leader found, or `None` if it had nothing to share.
    Follower(Option<T>),
}

pub struct Lead<'a, T> {
    flights: &'a Flights<T>,
    key: &'a [u8],
    followers: watch::Sender<Option<T>>,
}

impl<T: Clone> Flights<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub async fn join<'a>(&'a self, key: &'a [u8]) -> Role<'a, T> {
        let mut flight = {
            let mut flights = self.0.lock();
            let Some(flight) = flights.get(key) else {
                let (followers, flight) = watch::channel(None);
                flights.insert(key.into(), flight);
                return Role::Leader(Lead { flights: self, key, followers });
            };
            flight.clone()
        };
        Role::Follower(flight.wait_for(Option::is_some).await.ok().and_then(|found| found.clone()))
    }
}

impl<T> Lead<'_, T> {
    /// Ends the flight. `find` runs once nobody more can join, and only if somebody has.
    pub fn share(self, find: impl FnOnce() -> Option<T>) {
        let followers = self.followers.clone();
        drop(self);
        if followers.receiver_count() > 0 {
            followers.send_replace(find());
        }
    }
}

impl<T> Drop for Lead<'_, T> {
    fn drop(&mut self) {
        self.flights.0.lock().remove(self.key);
    }
}
