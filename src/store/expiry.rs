//! Finds pages that hold expired items, at no cost per item.
//!
//! A page's recorded time is never later than the expiry of any item on it. It may be earlier,
//! after an item left or was touched; the next sweep of the page corrects it.

use super::slabs::Page;

/// Chunks a shard may inspect each second, however few have expired.
const CHUNKS_PER_SECOND: usize = 32_768;
/// Chunks that each expired item pays for, so that sweeping goes on for as long as it is fruitful.
const CHUNKS_PER_FIND: usize = 32;

pub struct Expiry {
    /// A tournament tree: node `n` is the greater of `2n` and `2n + 1`, and the second half holds
    /// the pages. Times are negated, so that the soonest wins and untouched memory means never.
    tree: Vec<u32>,
    allowance: usize,
    second: u32,
}

impl Expiry {
    pub fn new(pages: usize) -> Self {
        Self { tree: vec![0; 2 * pages], allowance: 0, second: 0 }
    }

    /// Forgets every page.
    pub fn clear(&mut self) {
        self.tree = vec![0; self.tree.len()];
    }

    /// Records that an item on the page expires at this time; 0 changes nothing.
    pub fn note(&mut self, page: Page, expires: u32) {
        let urgency = expires.wrapping_neg();
        let mut node = self.tree.len() / 2 + page as usize;
        while urgency != 0 && node > 0 && self.tree[node] < urgency {
            self.tree[node] = urgency;
            node /= 2;
        }
    }

    pub fn forget(&mut self, page: Page) {
        let mut node = self.tree.len() / 2 + page as usize;
        self.tree[node] = 0;
        while node > 1 {
            node /= 2;
            self.tree[node] = self.tree[2 * node].max(self.tree[2 * node + 1]);
        }
    }

    /// The page longest overdue, unless this second's sweeping has already cost too much.
    pub fn due(&mut self, now: u32) -> Option<Page> {
        if now > self.second {
            (self.second, self.allowance) = (now, CHUNKS_PER_SECOND);
        }
        let soonest = self.tree[1];
        if self.allowance == 0 || !(1..=now).contains(&soonest.wrapping_neg()) {
            return None;
        }
        let pages = self.tree.len() / 2;
        let mut node = 1;
        while node < pages {
            node = 2 * node + usize::from(self.tree[2 * node] != soonest);
        }
        Some((node - pages) as Page)
    }

    pub fn charge(&mut self, inspected: usize, found: usize) {
        let earned = self.allowance + found * CHUNKS_PER_FIND;
        self.allowance = earned.saturating_sub(inspected).min(CHUNKS_PER_SECOND);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_come_due_soonest_first() {
        let mut expiry = Expiry::new(11);
        for (page, expires) in [(3, 9), (10, 5), (0, 7), (3, 6), (4, 0), (7, 11), (10, 8)] {
            expiry.note(page, expires);
        }
        assert_eq!(expiry.due(4), None);
        for page in [10, 3, 0] {
            assert_eq!(expiry.due(10), Some(page));
            expiry.forget(page);
        }
        assert_eq!(expiry.due(10), None);
    }

    #[test]
    fn fruitless_sweeping_waits_for_the_next_second() {
        let mut expiry = Expiry::new(2);
        expiry.note(1, 2);
        assert_eq!(expiry.due(2), Some(1));
        expiry.charge(CHUNKS_PER_SECOND, CHUNKS_PER_SECOND / CHUNKS_PER_FIND);
        assert_eq!(expiry.due(2), Some(1));
        expiry.charge(CHUNKS_PER_SECOND, 0);
        assert_eq!(expiry.due(2), None);
        assert_eq!(expiry.due(3), Some(1));
    }
}
