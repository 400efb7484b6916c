//! One scrape in Prometheus's text format.
//!
//! Each scrape has a recorder of its own, so a series that is no longer reported goes away.

use std::collections::BTreeMap;
use std::fmt::Write;

use ::metrics::{Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::formatting::{
    sanitize_label_value, write_help_line, write_type_line,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use crate::meter::{BUCKET_MICROS, Reading};

const METADATA: Metadata<'static> = Metadata::new(module_path!(), Level::INFO, None);

pub type Labels<'a> = &'a [(&'static str, &'a str)];

pub struct Exposition {
    recorder: PrometheusRecorder,
    /// The families that a recorder cannot hold: it takes no ready-made buckets or fractional counts.
    written: String,
}

impl Exposition {
    pub fn new() -> Self {
        Self { recorder: PrometheusBuilder::new().build_recorder(), written: String::new() }
    }

    pub fn counter(&self, name: &'static str, labels: Labels<'_>, total: u64, help: &'static str) {
        self.recorder.describe_counter(name.into(), None, help.into());
        self.recorder.register_counter(&key(name, labels), &METADATA).absolute(total);
    }

    pub fn gauge(&self, name: &'static str, labels: Labels<'_>, value: u64, help: &'static str) {
        self.fraction(name, labels, value as f64, help);
    }

    /// A gauge that need not be whole.
    pub fn fraction(&self, name: &'static str, labels: Labels<'_>, value: f64, help: &'static str) {
        self.recorder.describe_gauge(name.into(), None, help.into());
        self.recorder.register_gauge(&key(name, labels), &METADATA).set(value);
    }

    pub fn seconds_counter(&mut self, name: &str, seconds: f64, help: &str) {
        self.head(name, "counter", help);
        let _ = writeln!(self.written, "{name} {seconds}\n");
    }

    /// The latency of each reading, under its name as the value of `label`.
    pub fn histograms(
        &mut self,
        name: &str,
        label: &str,
        readings: &BTreeMap<String, Reading>,
        help: &str,
    ) {
        if readings.is_empty() {
            return;
        }
        self.head(name, "histogram", help);
        for (value, reading) in readings {
            let label = format!("{label}=\"{}\"", sanitize_label_value(&verbatim(value)));
            let bounds = BUCKET_MICROS.iter().map(|&micros| (micros as f64 / 1e6).to_string());
            let mut count = 0;
            for (bound, within) in bounds.chain(["+Inf".into()]).zip(reading.buckets) {
                count += within;
                let _ = writeln!(self.written, "{name}_bucket{{{label},le=\"{bound}\"}} {count}");
            }
            let _ = writeln!(self.written, "{name}_sum{{{label}}} {}", reading.micros as f64 / 1e6);
            let _ = writeln!(self.written, "{name}_count{{{label}}} {count}");
        }
        self.written.push('\n');
    }

    fn head(&mut self, name: &str, kind: &str, help: &str) {
        write_help_line(&mut self.written, name, None, None, help);
        write_type_line(&mut self.written, name, None, None, kind);
    }

    pub fn finish(self) -> String {
        self.recorder.handle().render() + &self.written
    }
}

fn key(name: &'static str, labels: Labels<'_>) -> Key {
    let labels = labels.iter().map(|&(label, value)| Label::new(label, verbatim(value)));
    Key::from_parts(name, labels.collect::<Vec<_>>())
}

/// The exporter takes a backslash for an escape that is already made, and would merge labels.
fn verbatim(value: &str) -> String {
    value.replace('\\', r"\\")
}
