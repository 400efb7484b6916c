//! Figures and text as a terminal shows them.

use console::{Alignment, measure_text_width, pad_str};

/// Keys come escaped. This is for the rest, and for whatever else may listen on the port.
pub fn tame(text: &str) -> String {
    text.replace(|it: char| it.is_control() && it != '\n', "\u{fffd}")
}

/// Three digits or so, in the largest of the units that fits.
fn scaled(mut number: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while number >= 999.5 && unit + 1 < units.len() {
        (number, unit) = (number / step, unit + 1);
    }
    let decimals = usize::from(number < 9.95 && number.fract() != 0.0);
    format!("{number:.decimals$}{}", units[unit])
}

pub fn count(count: f64) -> String {
    scaled(count, 1000.0, &["", "k", "M", "G"])
}

pub fn bytes(bytes: f64) -> String {
    scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB"])
}

pub fn seconds(seconds: f64) -> String {
    scaled((seconds * 1e6).round(), 1000.0, &["us", "ms", "s"])
}

/// Lines in which each column is as wide as its widest cell.
pub fn columns<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let widest = |at: usize| rows.iter().map(|row| measure_text_width(&row[at])).max();
    let widths: [_; N] = std::array::from_fn(|at| widest(at).unwrap_or(0) + 2);
    let line = |row: &[String; N]| {
        let cells =
            row.iter().zip(widths).map(|(it, width)| pad_str(it, width, Alignment::Left, None));
        String::from_iter(cells).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short() {
        assert_eq!(
            [0.0, 0.5, 999.0, 999.6, 12_345.0].map(count),
            ["0", "0.5", "999", "1.0k", "12k"]
        );
        assert_eq!([100.0, 1536.0, 1_048_576.0].map(bytes), ["100B", "1.5KiB", "1MiB"]);
        assert_eq!([0.000_25, 0.012, 2.5].map(seconds), ["250us", "12ms", "2.5s"]);
    }

    #[test]
    fn no_control_character_but_a_line_end_is_left() {
        assert_eq!(tame("é\x1b[2J\u{9b}\r\n"), "é\u{fffd}[2J\u{fffd}\u{fffd}\n");
    }
}
