//! Finds out which requests an error line answered, since it does not say.
//!
//! Most servers send one error in place of one reply. memcached's proxy sends one for each failed
//! key of a get, and then `END`. memcached itself, out of memory in a get, first discards the
//! replies that it has not sent yet. So after an error the proxy sends `version` and nothing more,
//! and counts the replies that come before its answer.

use std::collections::VecDeque;

use super::decode::{Expected, Garbled, MAX_VALUE, Shape, first_line, is_error};
use super::{Words, unsigned};

#[derive(Clone, Copy, PartialEq)]
enum Line {
    End,
    Error,
    Other,
}

/// Looks ahead through the input, from the error at its front, and consumes none of it.
#[derive(Default)]
pub(super) struct Audit {
    scanned: usize,
    hits: usize,
    /// Every line but the hits of gets.
    lines: Vec<Line>,
    after_last_error: usize,
}

#[derive(Default)]
pub(super) struct Finding {
    /// How many commands at the front have no reply that is surely theirs.
    pub lost: usize,
    /// How many bytes precede the replies to the others.
    pub skip: usize,
    /// For each error among those replies, whether its get goes on to an `END`.
    pub goes_on: VecDeque<bool>,
}

impl Audit {
    /// `None` until `version` is answered. `mid_get` says that a get's reply has begun.
    pub fn scan<T>(
        &mut self,
        input: &[u8],
        waiting: &VecDeque<(Expected, T)>,
        mid_get: bool,
    ) -> Result<Option<Finding>, Garbled> {
        while let Some(line) = first_line(input.get(self.scanned..).unwrap_or_default())? {
            if line.starts_with(b"VERSION ") {
                return Ok(Some(self.conclude(&commands(waiting, mid_get))));
            }
            self.scanned += line.len() + 2;
            let mut words = Words(line);
            match words.next() {
                Some(b"VALUE") => {
                    self.pass_value(words.nth(2))?;
                    self.hits += 1;
                }
                Some(b"VA") => {
                    self.pass_value(words.next())?;
                    self.lines.push(Line::Other);
                }
                Some(b"END") => self.lines.push(Line::End),
                // The server may have run a value as commands, `version` among them.
                Some(b"ERROR") => return Err(Garbled),
                _ if is_error(line) => {
                    self.lines.push(Line::Error);
                    self.after_last_error = self.scanned;
                }
                _ => self.lines.push(Line::Other),
            }
            // No key earns more than a line of its own and an `END`.
            if self.hits + self.lines.len() > 2 * (waiting.len() + 1) {
                return Err(Garbled);
            }
        }
        Ok(None)
    }

    fn pass_value(&mut self, len: Option<&[u8]>) -> Result<(), Garbled> {
        let len = len.and_then(unsigned::<usize>).filter(|&len| len <= MAX_VALUE);
        self.scanned += len.ok_or(Garbled)? + 2;
        Ok(())
    }

    fn conclude(&self, commands: &[usize]) -> Finding {
        // Each of these needs another number of lines, so no two can pair them differently.
        let pairing = [usize::MAX, 2, 1].into_iter().find_map(|it| pair(commands, &self.lines, it));
        if let Some(goes_on) = pairing {
            return Finding { goes_on, ..Finding::default() };
        }
        // Replies were discarded. Those after the last error can be counted from the end.
        let last = self.lines.rsplit(|line| *line == Line::Error).next().unwrap_or_default();
        let lost = commands.len().saturating_sub(last.len());
        let is_sure = self.lines.len() < commands.len()
            && commands[..lost].last().is_some_and(|&keys| keys > 0)
            && pair(&commands[lost..], last, usize::MAX).is_some();
        let (lost, skip) =
            if is_sure { (lost, self.after_last_error) } else { (commands.len(), self.scanned) };
        Finding { lost, skip, ..Finding::default() }
    }
}

/// For each command that is waiting, its number of keys if it is a get, and otherwise 0.
fn commands<T>(waiting: &VecDeque<(Expected, T)>, mid_get: bool) -> Vec<usize> {
    let mut commands = Vec::from_iter(mid_get.then_some(1));
    for (next, _) in waiting {
        match commands.last_mut() {
            Some(keys) if next.merged => *keys += 1,
            _ => commands.push(usize::from(next.shape == Shape::Values)),
        }
    }
    commands
}

/// Gives each command its lines, supposing that a get of `least_keys` or more goes on after an
/// error. If none is missing or left over, returns [`Finding::goes_on`].
fn pair(commands: &[usize], lines: &[Line], least_keys: usize) -> Option<VecDeque<bool>> {
    let (mut lines, mut goes_on) = (lines.iter(), VecDeque::new());
    for &keys in commands {
        loop {
            match (lines.next()?, keys) {
                (Line::Error, _) => goes_on.push_back(keys >= least_keys),
                (Line::End, 1..) | (Line::Other, 0) => break,
                _ => return None,
            }
            if keys < least_keys {
                break;
            }
        }
    }
    lines.next().is_none().then_some(goes_on)
}
