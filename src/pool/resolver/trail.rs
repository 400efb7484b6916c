//! Tells a name that has moved from one that gives its addresses by turns.

use std::time::{Duration, Instant};

/// How long an address that is no longer offered is remembered.
const MEMORY: Duration = Duration::from_secs(300);
const MOST_REMEMBERED: usize = 256;

/// The addresses that a name has had lately.
#[derive(Clone)]
pub struct Trail<T> {
    latest: Vec<T>,
    /// The others, oldest first, each with the time when it was left.
    former: Vec<(T, Instant)>,
    /// How often it has gone back to one of them. Once may be a change that was undone.
    returns: u8,
}

impl<T> Default for Trail<T> {
    fn default() -> Self {
        Self { latest: Vec::new(), former: Vec::new(), returns: 0 }
    }
}

impl<T: Clone + PartialEq> Trail<T> {
    /// Whether the name rotates, and this is among the addresses that it takes by turns.
    pub fn comes_back_to(&self, address: &T) -> bool {
        self.rotates() && self.former.iter().any(|(it, _)| it == address)
    }

    fn rotates(&self) -> bool {
        self.returns > 1
    }

    /// Takes an answer, and returns whether connections made before it should be replaced.
    pub fn follow(&mut self, found: &[T], now: Instant) -> bool {
        let remembered = self.former.len();
        self.former.retain(|(_, left)| now.saturating_duration_since(*left) < MEMORY);
        // Connections were let stay on that address, and it has not come back.
        let has_lost_one = self.rotates() && self.former.len() < remembered;
        let has_left = !self.latest.is_empty() && !self.latest.iter().any(|it| found.contains(it));
        let is_back = has_left && self.former.iter().any(|(it, _)| found.contains(it));
        self.returns = match self.former.is_empty() {
            true => 0,
            false => self.returns.saturating_add(is_back.into()),
        };
        let previous = std::mem::replace(&mut self.latest, found.to_vec());
        self.former.extend(previous.into_iter().map(|address| (address, now)));
        self.former.retain(|(it, _)| !found.contains(it));
        self.former.drain(..self.former.len().saturating_sub(MOST_REMEMBERED));
        has_lost_one || (has_left && !(is_back && self.rotates()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives one answer every five seconds, and returns the places of those that were moves.
    fn moves(answers: &str) -> Vec<usize> {
        let (mut trail, start) = (Trail::default(), Instant::now());
        let at = |place| start + Duration::from_secs(5 * place as u64);
        let answers = answers.split_whitespace().enumerate();
        answers.filter(|(n, it)| trail.follow(it.as_bytes(), at(*n))).map(|it| it.0).collect()
    }

    #[test]
    fn a_move_and_its_undoing_are_followed_at_once() {
        assert_eq!(moves("a ab b c c b"), [3, 5]);
        assert_eq!(moves(&format!("a b {}b a", "a ".repeat(70))), [1, 2, 72, 73]);
    }

    #[test]
    fn a_rotation_is_no_move_once_it_is_known() {
        assert_eq!(moves(&"a b c ".repeat(200)), [1, 2, 3]);
    }

    #[test]
    fn a_rotating_name_is_followed_when_it_gains_or_loses_an_address() {
        assert_eq!(moves("a b a b a b c"), [1, 2, 6]);
        assert_eq!(moves(&format!("a b a b a {}", "b ".repeat(200))), [1, 2, 65]);
    }
}
