//! What clients saw, and the check of it against the promises.
//!
//! Every write has a number of its own, which its value carries, so a read names the writes that
//! it saw. Text is a write's number and then `,N` for each append. A counter is a write's number
//! times [`UNIT`], and each `incr` adds its own number.

use std::collections::HashMap;

pub const UNIT: u64 = 1_000_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Get,
    Gets,
    Gat,
    Touch,
    Set,
    Add,
    Replace,
    Cas,
    Append,
    Incr,
    Delete,
}

#[derive(Clone, Debug)]
pub struct Operation {
    /// Rises in the order that one client sends.
    pub id: u64,
    pub client: usize,
    pub kind: Kind,
    pub meta: bool,
    pub key: String,
    /// On a clock that all clients share.
    pub sent: u64,
    pub answered: u64,
    pub reply: String,
    /// The write took effect, by its reply.
    pub acknowledged: bool,
    /// What a read or an `incr` returned.
    pub value: Option<String>,
}

impl Operation {
    /// Whether it must take effect first, if at all. A write that failed is no exception.
    fn precedes(&self, other: &Self) -> bool {
        self.answered < other.sent || (self.client == other.client && self.id < other.id)
    }

    fn replaces(&self) -> bool {
        matches!(self.kind, Kind::Set | Kind::Add | Kind::Replace | Kind::Cas | Kind::Delete)
    }

    fn number(&self) -> Option<u64> {
        self.value.as_ref()?.parse().ok()
    }
}

pub fn is_counter(key: &str) -> bool {
    key.contains(":n")
}

/// The writes that a value is made of.
pub fn parts(key: &str, value: &str) -> Option<Vec<u64>> {
    match is_counter(key) {
        true => Some(vec![value.parse::<u64>().ok()? / UNIT]),
        false => value.split(',').map(|part| part.parse().ok()).collect(),
    }
}

/// Every breach of promises 1 and 3.
pub fn check(history: &[Operation]) -> Vec<String> {
    let mut by_key: HashMap<&str, HashMap<u64, &Operation>> = HashMap::new();
    for operation in history {
        by_key.entry(&operation.key).or_default().insert(operation.id, operation);
    }
    let reads = history.iter().filter(|operation| operation.value.is_some());
    reads.filter_map(|read| check_read(read, &by_key[&*read.key]).err()).collect()
}

fn check_read(read: &Operation, others: &HashMap<u64, &Operation>) -> Result<(), String> {
    let ids = parts(&read.key, read.value.as_deref().unwrap_or_default());
    let seen = ids
        .and_then(|ids| ids.iter().map(|id| others.get(id).copied()).collect::<Option<Vec<_>>>());
    let seen = seen.ok_or_else(|| format!("wrong reply: no such value was written\n{read:?}"))?;
    for (index, write) in seen.iter().enumerate() {
        let refused = !write.acknowledged && !write.reply.starts_with("SERVER_ERROR");
        if refused || read.precedes(write) || seen[..index].iter().any(|it| write.precedes(it)) {
            return Err(format!("wrong order: a write shows where it cannot\n{write:?}\n{read:?}"));
        } else if seen[..index].iter().any(|it| it.id == write.id) {
            return Err(format!("repeated: an append shows twice\n{read:?}"));
        }
    }
    let outdates = |write: &&&Operation| {
        let newer = write.acknowledged && write.precedes(read) && seen[0].precedes(write);
        newer
            && match write.kind {
                Kind::Append => seen.iter().all(|part| part.precedes(write)),
                Kind::Incr => {
                    let number = write.number().filter(|number| number / UNIT == seen[0].id);
                    number > read.number()
                }
                _ => write.replaces(),
            }
    };
    match others.values().filter(outdates).min_by_key(|write| write.id) {
        Some(write) => {
            Err(format!("resurrection: old, new, read\n{:?}\n{write:?}\n{read:?}", seen[0]))
        }
        None => Ok(()),
    }
}

/// The numbers of the commands in a transcript that are not safe to repeat.
fn unrepeatable(transcript: &str) -> Vec<u64> {
    let lines = Vec::from_iter(transcript.split("\r\n"));
    let number = |pair: &[&str]| {
        let words = Vec::from_iter(pair[0].split(' '));
        let flag = |name: &str| words.iter().skip(2).find_map(|word| word.strip_prefix(name));
        // A client's add has an absolute expiry, which tells it from a route's copy of its value.
        let absolute = |ttl: Option<&str>| ttl.is_some_and(|ttl| ttl.len() == 10);
        let stored = || parts(words.get(1)?, pair[1].trim_start_matches(','))?.pop();
        match words[0] {
            "incr" => words.get(2)?.parse().ok(),
            "ma" => flag("D")?.parse().ok(),
            "append" | "cas" => stored(),
            "add" if absolute(words.get(3).copied()) => stored(),
            "ms" if flag("MA").or(flag("C")).is_some() => stored(),
            "ms" if flag("ME").is_some() && absolute(flag("T")) => stored(),
            _ => None,
        }
    };
    lines.windows(2).filter_map(number).collect()
}

/// Every breach of promise 2, from what all servers were sent.
pub fn check_transcripts(history: &[Operation], transcripts: &[String]) -> Vec<String> {
    let mut times: HashMap<u64, usize> = HashMap::new();
    transcripts
        .iter()
        .flat_map(|it| unrepeatable(it))
        .for_each(|id| *times.entry(id).or_default() += 1);
    let breach = |operation: &Operation| {
        let once = matches!(operation.kind, Kind::Add | Kind::Cas | Kind::Append | Kind::Incr);
        match times.get(&operation.id) {
            Some(times @ 2..) => Some(format!("repeated: sent {times} times\n{operation:?}")),
            None if once && operation.acknowledged => {
                Some(format!("invented: never sent\n{operation:?}"))
            }
            _ => None,
        }
    };
    history.iter().filter_map(breach).collect()
}

#[test]
fn the_checker_knows_each_kind_of_breach() {
    let step = |id: u64, kind, value: Option<&str>| Operation {
        id,
        client: id as usize,
        kind,
        meta: false,
        key: "a:1".into(),
        sent: 2 * id,
        answered: 2 * id + 1,
        reply: String::new(),
        acknowledged: value.is_none(),
        value: value.map(Into::into),
    };
    let verdict = |second, value| {
        let history = [
            step(1, Kind::Set, None),
            step(2, second, None),
            step(3, Kind::Get, Some(value)),
            step(4, Kind::Set, None),
        ];
        check(&history).concat().split(':').next().unwrap().to_owned()
    };
    assert_eq!(verdict(Kind::Set, "2"), "");
    assert_eq!(verdict(Kind::Append, "1,2"), "");
    assert_eq!(verdict(Kind::Set, "1"), "resurrection");
    assert_eq!(verdict(Kind::Delete, "1"), "resurrection");
    assert_eq!(verdict(Kind::Append, "1"), "resurrection");
    assert_eq!(verdict(Kind::Append, "1,2,2"), "repeated");
    assert_eq!(verdict(Kind::Set, "4"), "wrong order");
    assert_eq!(verdict(Kind::Set, "9"), "wrong reply");

    let append = [step(2, Kind::Append, None)];
    let sent = ["append a:1 0 0 2\r\n,2\r\n".to_owned(), "ms a:1 2 MA\r\n,2\r\n".to_owned()];
    assert!(check_transcripts(&append, &sent[..1]).is_empty());
    assert!(check_transcripts(&append, &sent)[0].starts_with("repeated"));
}
