//! Bounds the work of Lua's pattern matcher, inside which no hook fires.
//!
//! A short subject is safe whatever it holds. For any other, the search is rehearsed here, where
//! it can be interrupted, and Lua repeats it only if it ended. The rehearsal must therefore take
//! the same steps as Lua's matcher, and may give up on a pattern only where Lua raises an error.

use mlua::{Error, Result};

/// Steps that a search may take without a rehearsal.
const FREE_STEPS: f64 = 262_144.0;
const MAX_SAFE_LENGTH: usize = 4096;
const STEPS_PER_CHECK: usize = 8192;
/// Lua's own limits.
const MAX_DEPTH: usize = 200;
const MAX_CAPTURES: usize = 32;

/// Subjects shorter than this need no rehearsal.
pub(super) fn safe_length(pattern: &[u8]) -> usize {
    // Each of these can multiply the work by the subject's length, as can the choice of a start.
    let repeats = pattern.iter().filter(|byte| b"*+-?".contains(byte)).count();
    let scans =
        pattern.windows(2).filter(|pair| matches!(pair, [b'%', b'b' | b'1'..=b'9'])).count();
    let steps = FREE_STEPS / (pattern.len() + 1) as f64;
    let length = steps.powf(1.0 / (repeats + scans + 1) as f64) as usize;
    length.min(MAX_SAFE_LENGTH)
}

/// What `find`, `match`, `gmatch` or `gsub` is about to do.
pub(super) struct Search {
    pub start: usize,
    /// It ends after this many matches.
    pub most: usize,
    /// Whether a leading `^` is an anchor; in `gmatch` it is not.
    pub anchors: bool,
}

/// Counts the matches, calling `check` every so many steps and failing if it does.
pub(super) fn rehearse(
    subject: &[u8],
    pattern: &[u8],
    search: Search,
    check: &dyn Fn() -> Result<()>,
) -> Result<usize> {
    let anchored = search.anchors && pattern.starts_with(b"^");
    let mut matcher = Matcher { subject, pattern, captures: Vec::new(), steps: 0, check };
    let (mut at, mut last_end, mut matches) = (search.start, None, 0);
    while at <= subject.len() && matches < search.most {
        match matcher.attempt(at, usize::from(anchored), 0) {
            Ok(Some(end)) if last_end != Some(end) => {
                (at, last_end, matches) = (end, Some(end), matches + 1);
            }
            Ok(_) => at += 1,
            Err(Halt::Malformed) => break,
            Err(Halt::Interrupted(error)) => return Err(*error),
        }
        if anchored {
            break;
        }
        matcher.captures.clear();
    }
    Ok(matches)
}

enum Halt {
    /// Lua will stop at the same step, with its own message.
    Malformed,
    Interrupted(Box<Error>),
}

type Step<T> = std::result::Result<T, Halt>;

#[derive(Clone, Copy)]
enum Capture {
    Open(usize),
    Closed(usize, usize),
    Position,
}

/// Throughout, `s` is an offset in the subject and `p` one in the pattern.
struct Matcher<'a> {
    subject: &'a [u8],
    pattern: &'a [u8],
    captures: Vec<Capture>,
    steps: usize,
    check: &'a dyn Fn() -> Result<()>,
}

impl Matcher<'_> {
    fn charge(&mut self, steps: usize) -> Step<()> {
        self.steps += steps;
        if self.steps >= STEPS_PER_CHECK {
            self.steps = 0;
            (self.check)().map_err(|error| Halt::Interrupted(Box::new(error)))?;
        }
        Ok(())
    }

    /// Where a match of the pattern from `p` ends, if there is one at `s`.
    fn attempt(&mut self, mut s: usize, mut p: usize, depth: usize) -> Step<Option<usize>> {
        if depth > MAX_DEPTH {
            return Err(Halt::Malformed);
        }
        loop {
            self.charge(1)?;
            let next = match self.pattern[p..] {
                [] => return Ok(Some(s)),
                [b'$'] => return Ok((s == self.subject.len()).then_some(s)),
                [b'(', b')', ..] => return self.open(Capture::Position, s, p + 2, depth),
                [b'(', ..] => return self.open(Capture::Open(s), s, p + 1, depth),
                [b')', ..] => return self.close(s, p + 1, depth),
                [b'%', b'b', open, close, ..] => self.balanced(s, open, close)?.map(|s| (s, p + 4)),
                [b'%', b'f', b'[', ..] => self.frontier(s, p + 2)?.map(|p| (s, p)),
                [b'%', b'b' | b'f', ..] => return Err(Halt::Malformed),
                [b'%', digit @ b'0'..=b'9', ..] => self.repeated(s, digit)?.map(|s| (s, p + 2)),
                _ => {
                    let end = self.class_end(p)?;
                    match (self.accepts(s, p, end)?, self.pattern.get(end)) {
                        (false, Some(b'*' | b'?' | b'-')) => Some((s, end + 1)),
                        (false, _) => None,
                        (true, Some(b'?')) => match self.attempt(s + 1, end + 1, depth + 1)? {
                            None => Some((s, end + 1)),
                            found => return Ok(found),
                        },
                        (true, Some(b'+')) => return self.longest(s + 1, p, end, depth),
                        (true, Some(b'*')) => return self.longest(s, p, end, depth),
                        (true, Some(b'-')) => return self.shortest(s, p, end, depth),
                        (true, _) => Some((s + 1, end)),
                    }
                }
            };
            let Some(next) = next else { return Ok(None) };
            (s, p) = next;
        }
    }

    fn longest(&mut self, s: usize, p: usize, end: usize, depth: usize) -> Step<Option<usize>> {
        let mut last = s;
        while self.accepts(last, p, end)? {
            last += 1;
        }
        for s in (s..=last).rev() {
            if let Some(found) = self.attempt(s, end + 1, depth + 1)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn shortest(
        &mut self,
        mut s: usize,
        p: usize,
        end: usize,
        depth: usize,
    ) -> Step<Option<usize>> {
        loop {
            let found = self.attempt(s, end + 1, depth + 1)?;
            if found.is_some() || !self.accepts(s, p, end)? {
                return Ok(found);
            }
            s += 1;
        }
    }

    fn open(&mut self, capture: Capture, s: usize, p: usize, depth: usize) -> Step<Option<usize>> {
        if self.captures.len() >= MAX_CAPTURES {
            return Err(Halt::Malformed);
        }
        self.captures.push(capture);
        let found = self.attempt(s, p, depth + 1)?;
        if found.is_none() {
            self.captures.pop();
        }
        Ok(found)
    }

    fn close(&mut self, s: usize, p: usize, depth: usize) -> Step<Option<usize>> {
        let open =
            self.captures.iter().enumerate().rev().find_map(|(index, capture)| match *capture {
                Capture::Open(start) => Some((index, start)),
                _ => None,
            });
        let (index, start) = open.ok_or(Halt::Malformed)?;
        self.captures[index] = Capture::Closed(start, s);
        let found = self.attempt(s, p, depth + 1)?;
        if found.is_none() {
            self.captures[index] = Capture::Open(start);
        }
        Ok(found)
    }

    fn balanced(&mut self, s: usize, open: u8, close: u8) -> Step<Option<usize>> {
        if self.subject.get(s) != Some(&open) {
            return Ok(None);
        }
        let mut unclosed = 1_usize;
        for (at, &byte) in self.subject.iter().enumerate().skip(s + 1) {
            self.charge(1)?;
            if byte == close {
                unclosed -= 1;
                if unclosed == 0 {
                    return Ok(Some(at + 1));
                }
            } else if byte == open {
                unclosed += 1;
            }
        }
        Ok(None)
    }

    /// The end of the set at `p`, if the subject enters that set at `s`.
    fn frontier(&mut self, s: usize, p: usize) -> Step<Option<usize>> {
        let end = self.class_end(p)?;
        self.charge(end - p)?;
        let set = &self.pattern[p + 1..end - 1];
        let before = s.checked_sub(1).map_or(0, |at| self.subject[at]);
        let here = self.subject.get(s).copied().unwrap_or(0);
        Ok((!in_set(before, set) && in_set(here, set)).then_some(end))
    }

    /// A back-reference.
    fn repeated(&mut self, s: usize, digit: u8) -> Step<Option<usize>> {
        match digit.checked_sub(b'1').and_then(|index| self.captures.get(usize::from(index))) {
            Some(&Capture::Closed(start, end)) => {
                self.charge(end - start)?;
                let again = self.subject[s..].starts_with(&self.subject[start..end]);
                Ok(again.then_some(s + end - start))
            }
            Some(Capture::Position) => Ok(None),
            Some(Capture::Open(_)) | None => Err(Halt::Malformed),
        }
    }

    /// The end of the one-character class that starts at `p`.
    fn class_end(&self, p: usize) -> Step<usize> {
        let byte = |at: usize| self.pattern.get(at).copied().ok_or(Halt::Malformed);
        match byte(p)? {
            b'%' => byte(p + 1).map(|_| p + 2),
            b'[' => {
                let mut at = p + 1 + usize::from(byte(p + 1)? == b'^');
                loop {
                    at += 1 + usize::from(byte(at)? == b'%');
                    if byte(at)? == b']' {
                        return Ok(at + 1);
                    }
                }
            }
            _ => Ok(p + 1),
        }
    }

    fn accepts(&mut self, s: usize, p: usize, end: usize) -> Step<bool> {
        self.charge(end - p)?;
        Ok(self.subject.get(s).is_some_and(|&byte| match self.pattern[p] {
            b'.' => true,
            b'%' => in_class(byte, self.pattern[p + 1]),
            b'[' => in_set(byte, &self.pattern[p + 1..end - 1]),
            literal => byte == literal,
        }))
    }
}

/// `set` is the text between the brackets.
fn in_set(byte: u8, set: &[u8]) -> bool {
    let negated = set.starts_with(b"^");
    let mut rest = &set[usize::from(negated)..];
    loop {
        let (found, length) = match *rest {
            [] => return negated,
            [b'%', class, ..] => (in_class(byte, class), 2),
            // A range that ends in "%" can leave one last, which then escapes the bracket.
            [b'%'] => (byte == b']', 1),
            [low, b'-', high, ..] => ((low..=high).contains(&byte), 3),
            [literal, ..] => (byte == literal, 1),
        };
        if found {
            return !negated;
        }
        rest = &rest[length..];
    }
}

fn in_class(byte: u8, class: u8) -> bool {
    let member = match class.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'g' => byte.is_ascii_graphic(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => matches!(byte, b'\t'..=b'\r' | b' '),
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return byte == class,
    };
    member != class.is_ascii_uppercase()
}
