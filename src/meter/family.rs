//! Counters by label, one copy per thread.
//!
//! A label lives while any route tree holds it. A reload builds the new tree before it drops the
//! old one, so counts survive it, and labels that the new tree lacks go away.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

type Copies<T> = Vec<(ThreadId, Arc<T>)>;

#[derive(Default)]
pub struct Family<T>(Mutex<BTreeMap<String, Copies<T>>>);

impl<T: Default> Family<T> {
    /// This thread's copy.
    pub fn get(&self, label: &str) -> Arc<T> {
        let mut labels = self.0.lock();
        let copies = labels.entry(label.to_owned()).or_default();
        let thread = thread::current().id();
        if let Some((_, copy)) = copies.iter().find(|(owner, _)| *owner == thread) {
            return copy.clone();
        }
        // Reloads build trees on threads that come and go, whose copies would otherwise pile up.
        for (owner, copy) in copies.iter_mut() {
            if Arc::get_mut(copy).is_some() {
                *owner = thread;
                return copy.clone();
            }
        }
        let copy = Arc::<T>::default();
        copies.push((thread, copy.clone()));
        copy
    }

    /// Forgets the labels that no tree holds.
    pub fn prune(&self) {
        self.0
            .lock()
            .retain(|_, copies| copies.iter().any(|(_, copy)| Arc::strong_count(copy) > 1));
    }

    /// Folds the copies of each label into one value.
    pub fn sum<S: Default>(&self, add: impl Fn(&T, &mut S)) -> BTreeMap<String, S> {
        self.prune();
        let total = |copies: &Copies<T>| {
            let mut sum = S::default();
            copies.iter().for_each(|(_, copy)| add(copy, &mut sum));
            sum
        };
        self.0.lock().iter().map(|(label, copies)| (label.clone(), total(copies))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::meter::Counter;

    #[test]
    fn passing_threads_share_one_copy_and_lose_no_count() {
        let family = Family::<Counter>::default();
        let _held = family.get("label");
        for _ in 0..20 {
            thread::scope(|scope| _ = scope.spawn(|| family.get("label").add(1)));
        }
        assert_eq!(family.0.lock()["label"].len(), 2);
        assert_eq!(family.sum(Counter::add_to)["label"], 20);
    }
}
