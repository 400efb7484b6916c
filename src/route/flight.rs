//! Lets concurrent requests, on any worker, share one piece of work.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::SetOnce;

type Flight<T> = Arc<SetOnce<Option<T>>>;

pub struct Flights<T>(Mutex<BTreeMap<Vec<u8>, Flight<T>>>);

pub enum Role<'a, T> {
    /// Nobody else is at it: do the work and tell the others.
    Leader(Lead<'a, T>),
    /// What the leader found, or `None` if it had nothing to share.
    Follower(Option<T>),
}

pub struct Lead<'a, T> {
    flights: &'a Flights<T>,
    /// `None` once the flight has ended.
    key: Option<&'a [u8]>,
}

impl<T> Default for Flights<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Flights<T> {
    pub async fn join<'a>(&'a self, key: &'a [u8]) -> Role<'a, T> {
        let flight = {
            let mut flights = self.0.lock();
            let Some(flight) = flights.get(key) else {
                flights.insert(key.into(), Flight::default());
                return Role::Leader(Lead { flights: self, key: Some(key) });
            };
            flight.clone()
        };
        Role::Follower(flight.wait().await.clone())
    }
}

impl<T> Lead<'_, T> {
    /// Ends the flight. `find` runs once nobody more can join, and only if somebody has.
    pub fn share(&mut self, find: impl FnOnce() -> Option<T>) {
        let flight = self.key.take().and_then(|key| self.flights.0.lock().remove(key));
        if let Some(flight) = flight.filter(|flight| Arc::strong_count(flight) > 1) {
            let _ = flight.set(find());
        }
    }
}

impl<T> Drop for Lead<'_, T> {
    fn drop(&mut self) {
        self.share(|| None);
    }
}
