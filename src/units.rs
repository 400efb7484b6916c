//! Sizes, durations and names as people write them, in flags, TOML and Lua alike.

use std::time::Duration;

pub const MIB: usize = 1 << 20;
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// `64M`, `64MB` and `64MiB` are all binary. A bare number counts in `bare` bytes.
pub fn size(text: &str, bare: usize) -> Result<usize, String> {
    let invalid =
        || format!("{text:?} is not a size; write it like \"512KiB\", \"64MiB\" or \"2GiB\"");
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.to_ascii_lowercase().as_str() {
        "" => bare as u64,
        "b" => 1,
        "k" | "kb" | "ki" | "kib" => 1 << 10,
        "m" | "mb" | "mi" | "mib" => 1 << 20,
        "g" | "gb" | "gi" | "gib" => 1 << 30,
        "t" | "tb" | "ti" | "tib" => 1 << 40,
        _ => return Err(invalid()),
    };
    match number.trim().parse::<f64>().map_err(|_| invalid())? * unit as f64 {
        bytes if (0.0..=(1u64 << 40) as f64).contains(&bytes) => Ok(bytes as usize),
        bytes if bytes > 0.0 && unit == MIB as u64 => {
            Err(format!("{text:?} is more than 1 TiB; a bare number here is MiB, so add a unit"))
        }
        _ => Err(invalid()),
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let hint = r#"write it with a unit, like "250ms", "5s" or "10m""#;
    let duration = humantime::parse_duration(text.trim()).ok().filter(|it| *it <= LONGEST);
    duration.ok_or_else(|| format!("{text:?} is not a duration; {hint}"))
}

/// The end of a message about a misspelt name: the nearest one, or else all of them.
pub fn suggest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let distance = |name: &str| strsim::damerau_levenshtein(&wrong.to_lowercase(), name);
    let near = |name: &&&str| distance(name) <= 1 + wrong.len() / 4 || name.starts_with(wrong);
    match known.iter().filter(near).min_by_key(|name| distance(name)) {
        Some(name) => format!("did you mean `{name}`?"),
        None if known.is_empty() => "there are none".into(),
        None => format!("expected one of: {}", known.join(", ")),
    }
}

/// The whole message about a name that is none of the known ones.
pub fn no_such<'a>(kind: &str, wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    format!("there is no {kind} {wrong:?}; {}", suggest(wrong, known))
}

/// Points out a space or quote that came from a web page and looks like a plain one.
pub fn lookalike(line: &str) -> Option<String> {
    let is_odd = |it: &char| !it.is_ascii() && (it.is_whitespace() || "“”‘’\u{200b}".contains(*it));
    let odd = u32::from(line.chars().find(is_odd)?);
    Some(format!("; the line holds U+{odd:04X}, so retype its spaces and quotes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_spelt() {
        for text in ["64M", "64MB", "64MiB", "64 mb", "64Mi", "65536k", "0.0625GiB", "64"] {
            assert_eq!(size(text, MIB), Ok(64 * MIB), "{text}");
        }
        for text in ["", "MB", "-1", "64XB", "1,5G", "NaN", "67108864"] {
            assert!(size(text, MIB).is_err(), "{text}");
        }
    }
}
