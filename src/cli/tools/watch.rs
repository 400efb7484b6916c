//! `shuntly watch`: a line for each request, as it ends.

use std::ffi::OsString;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use super::{AdminPort, format, show, show_json, text};
use crate::admin::tools::watch::{Entry, Request};
use crate::units;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    port: AdminPort,
    /// Only keys that start with this
    #[arg(long, value_name = "P")]
    prefix: Option<OsString>,
    /// Only clients at this address
    #[arg(long, value_name = "IP")]
    client: Option<IpAddr>,
    /// Only values of at least this size, written or found
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| units::size(text, 1))]
    min_size: Option<usize>,
    /// Only requests that took at least this long
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    min_latency: Option<Duration>,
    /// Stop after this many requests
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,
    /// Print one line of JSON per request
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<(), String> {
    let Arguments { port, prefix, client, min_size, min_latency, count, json } = arguments;
    let parameters = [
        ("prefix", prefix.map(OsString::into_vec)),
        ("client", text(client)),
        ("min_size", text(min_size)),
        ("min_micros", text(min_latency.map(|it| it.as_micros()))),
    ];
    let mut left = count.map_or(u64::MAX, u64::from);
    let on_open = || eprintln!("watching {}; times are UTC", port.admin);
    port.follow("/watch", &parameters, on_open, |entry: Entry| {
        match &entry {
            _ if json => show_json(&entry),
            Entry::Request(request) => show(&line(request)),
            Entry::Lost { lost } => show(&format!("lines lost: {lost}; narrow the filter\n")),
        }?;
        left -= u64::from(matches!(entry, Entry::Request(_)));
        Ok(if left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })
}

/// The key comes last but for the cause, since its length varies most.
fn line(request: &Request) -> String {
    let Request { time, client, command, key, result, .. } = request;
    let time = time.get(11..23).unwrap_or(time);
    let (size, latency) = (format::bytes(request.size as f64), format::seconds(request.seconds));
    let [route, server] = [&request.route, &request.server].map(|it| it.as_deref().unwrap_or("-"));
    let cause = request.cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
    format!(
        "{time} {client:21} {command:7} {result:10} {size:>6} {latency:>5} {route:8} {server:21} \
         {key}{cause}\n"
    )
}
