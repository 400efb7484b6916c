//! `shuntly inspect`: where a key goes, and what each place has of it.

use std::ffi::OsString;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use super::{AdminPort, format, show, show_json, text};
use crate::admin::tools::inspect::{Copy, Item, Report, State, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    port: AdminPort,
    /// The listener's name [default: the first]
    #[arg(long)]
    listener: Option<String>,
    /// Send a get to servers that lack meta commands, although it counts as a read there
    #[arg(long)]
    get: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// As a client sends it
    key: OsString,
}

pub fn run(Arguments { port, listener, get, json, key }: Arguments) -> Result<(), String> {
    let parameters = [
        ("key", Some(key.into_vec())),
        ("listener", text(listener)),
        ("get", text(get.then_some(1))),
    ];
    port.follow(
        "/inspect",
        &parameters,
        || (),
        |report: Report| {
            if json { show_json(&report) } else { show(&page(&report)) }.map(ControlFlow::Break)
        },
    )
}

fn page(report: &Report) -> String {
    let headings = ["ROLE", "SERVER", "VERSION", "SIZE", "FLAGS", "TTL", "AGE", "NOTES"];
    let mut rows = vec![headings.map(String::from)];
    rows.extend(report.copies.iter().map(row));
    let table = if rows.len() > 1 { format::columns(&rows).join("\n") + "\n\n" } else { "".into() };
    let is_unsure = report.copies.iter().any(|it| it.state == State::Unknown);
    let verdict = match report.verdict {
        Verdict::Agree if is_unsure => {
            "The copies that were found agree, but not every server could be asked."
        }
        Verdict::Agree => "The copies that were found agree.",
        Verdict::Differ => "The copies differ.",
        Verdict::Partial => "The copies that were found agree, but a copy or a piece is missing.",
        Verdict::Absent => "There is no copy that could be served.",
        Verdict::Unknown => "No copy was found, but not every server could be asked.",
    };
    format!("{}\n{table}{verdict}\n", report.text)
}

fn row(copy: &Copy) -> [String; 8] {
    let span = |seconds| humantime::format_duration(Duration::from_secs(seconds)).to_string();
    let [version, size, flags, ttl, age] = match &copy.item {
        Some(item) => [
            Some(item.version.to_string()),
            Some(item.size.to_string()),
            Some(item.flags.to_string()),
            item.ttl_seconds.map(|ttl| ttl.try_into().map_or("never".into(), span)),
            item.age_seconds.map(|age| span(age.into())),
        ],
        None => {
            let state = if copy.state == State::Absent { "absent" } else { "unknown" };
            [Some(state.into()), None, None, None, None]
        }
    }
    .map(|cell| cell.unwrap_or("-".into()));
    let server = copy.server.clone().unwrap_or("this proxy".into());
    [copy.role.clone(), server, version, size, flags, ttl, age, notes(copy).join("; ")]
}

fn notes(copy: &Copy) -> Vec<String> {
    let is = |holds: fn(&Item) -> bool| copy.item.as_ref().is_some_and(holds);
    let marks = [
        (!copy.up, "down"),
        (copy.owed, "owed: to be deleted before it is served"),
        (copy.fenced, "fenced: a write that timed out may still arrive"),
        (copy.notice, "the fleet has an open notice for it"),
        (is(|item| item.fetched == Some(false)), "not read since it was written"),
        (is(|item| item.stale), "marked stale"),
        (is(|item| item.on_disk), "on disk"),
    ];
    let pieces = copy.item.as_ref().and_then(|item| item.pieces).map(|pieces| {
        format!("{} of {} pieces found, {} missing", pieces.found, pieces.count, pieces.missing)
    });
    let marks = marks.into_iter().filter(|(holds, _)| *holds).map(|(_, mark)| mark.into());
    marks.chain(pieces).chain(copy.reason.clone()).collect()
}
