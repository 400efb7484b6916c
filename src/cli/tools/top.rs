//! `shuntly top`: the busiest keys, prefixes, routes, clients and servers, and the largest values.
//!
//! It leaves the terminal's modes alone, so there is nothing to restore however it ends, and the
//! last view stays for a key to be copied from.

use std::ops::ControlFlow;

use console::{Term, style, truncate_str};

use super::{AdminPort, format, show, show_json, text};
use crate::admin::tools::top::{Figures, MOST_SECONDS, Row, Summary};
use crate::admin::tools::watch::Request;
use crate::cli::print;

/// For each table, when there is no terminal to fit.
const ROWS: usize = 10;
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[2K";
const CLEAR_BELOW: &str = "\x1b[J";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    port: AdminPort,
    /// Print one summary of this many seconds, and exit
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MOST_SECONDS))]
    seconds: Option<u64>,
    /// Print one line of JSON per summary
    #[arg(long)]
    json: bool,
}

/// A heading, and the rows under it.
type Table = (String, Vec<String>);

pub fn run(Arguments { port, seconds, json }: Arguments) -> Result<(), String> {
    port.follow(
        "/top",
        &[("seconds", text(seconds))],
        || (),
        |summary: Summary| {
            let (title, tables) = (title(&summary, &port), tables(&summary));
            match Term::stdout().size_checked().filter(|_| seconds.is_none()) {
                _ if json => show_json(&summary),
                Some((height, width)) => {
                    print(&screen(&title, &tables, height.into(), width.into()))
                }
                None => show(&page(&title, &tables)),
            }?;
            Ok(if seconds.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        },
    )
}

fn title(summary: &Summary, port: &AdminPort) -> String {
    let [requests, hit_ratio, _, errors, bytes, mean, _] = cells(&summary.total, summary.seconds);
    let admin = &port.admin;
    format!("{admin}  {requests} req/s  hits {hit_ratio}  {errors} err/s  {bytes}/s  mean {mean}")
}

fn cells(figures: &Figures, seconds: f64) -> [String; 7] {
    let rate = |count: u64| format::count(count as f64 / seconds);
    [
        rate(figures.requests),
        figures.hit_ratio.map_or("-".into(), |ratio| format!("{:.0}%", 100.0 * ratio)),
        rate(figures.misses),
        rate(figures.errors),
        format::bytes(figures.bytes as f64 / seconds),
        format::seconds(figures.mean_seconds),
        format::seconds(figures.max_seconds),
    ]
}

/// The name comes last, where a narrow terminal cuts it and not the figures.
fn line(cells: [impl AsRef<str>; 7], name: &str) -> String {
    let cells = cells.iter().zip([6, 6, 7, 6, 8, 6, 6]);
    String::from_iter(cells.map(|(cell, width)| format!("{:>width$}", cell.as_ref()))) + "  " + name
}

fn tables(summary: &Summary) -> Vec<Table> {
    let table = |heading, rows: &[Row]| {
        let row = |Row { name, figures }: &Row| {
            line(cells(figures, summary.seconds), if name.is_empty() { "(none)" } else { name })
        };
        let headings = ["req/s", "hits", "miss/s", "err/s", "bytes/s", "mean", "max"];
        (line(headings, heading), rows.iter().map(row).collect())
    };
    let mut tables = vec![table("KEY", &summary.keys), table("PREFIX", &summary.prefixes)];
    tables.extend((summary.routes.len() > 1).then(|| table("ROUTE", &summary.routes)));
    tables.extend([table("CLIENT", &summary.clients), table("SERVER", &summary.servers)]);
    let large = |size: &str, command: &str, result: &str, client: &str, key: &str| {
        format!("{size:>6} {command:7} {result:8} {client:22} {key}")
    };
    let largest =
        summary.largest.iter().map(|Request { size, command, result, client, key, .. }| {
            large(&format::bytes(*size as f64), command, result, client, key)
        });
    tables.push((large("size", "command", "result", "client", "LARGEST VALUE"), largest.collect()));
    tables
}

fn page(title: &str, tables: &[Table]) -> String {
    let mut page = format!("{title}\n\n");
    for (heading, rows) in tables {
        [heading]
            .into_iter()
            .chain(rows.iter().take(ROWS))
            .for_each(|it| page += &format!("{it}\n"));
        page.push('\n');
    }
    page
}

/// Draws over the last view, with as many rows of each table as fit.
fn screen(title: &str, tables: &[Table], height: usize, width: usize) -> String {
    // The cursor rests on the last line.
    let room = height.saturating_sub(1);
    let lines_with = |most| 1 + tables.iter().map(|it| 1 + it.1.len().min(most)).sum::<usize>();
    let most = (1..=height).take_while(|most| lines_with(*most) <= room).last().unwrap_or(1);
    let fit = |line: &str| truncate_str(&format::tame(line), width, "…").into_owned();
    let mut lines = vec![fit(title)];
    for (heading, rows) in tables {
        lines.push(style(fit(&format!("{heading:width$}"))).reverse().to_string());
        lines.extend(rows.iter().take(most).map(|row| fit(row)));
    }
    let lines = lines.iter().take(room).map(|line| format!("{CLEAR_LINE}{line}\n"));
    format!("{HOME}{}{CLEAR_BELOW}", String::from_iter(lines))
}
