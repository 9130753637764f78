//! Durations and outside text, as people write and read them.

use std::fmt::{self, Write};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use crate::{Error, Result};

/// Anything longer is a slip of the unit, and would switch detection off.
const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);
const SHORTEST: Duration = Duration::from_millis(1);

/// Reads a duration such as `300ms`, `1.5s`, `2m` or `1h 30m`.
///
/// It must be zero, or from a millisecond to a year.
///
/// ```
/// assert_eq!(heeler::parse_duration("1.5s")?.as_millis(), 1500);
/// assert!(heeler::parse_duration("5").is_err());
/// # Ok::<(), heeler::Error>(())
/// ```
pub fn parse_duration(text: &str) -> Result<Duration> {
    let refuse = |why: &dyn fmt::Display| {
        Error::new(format_args!("{text:?} is not a duration: {why}; write 300ms, 1.5s or 2m"))
    };
    let trimmed = text.trim();
    if trimmed.starts_with('-') {
        return Err(refuse(&"it is negative"));
    }
    // The parser would read `5M` as five months.
    if trimmed.contains(|c: char| c.is_ascii_uppercase()) {
        return Err(refuse(&"units are lower case"));
    }
    // The parser panics where terms add up to just past the longest `Duration`.
    let is_vast = |term: &[u8]| {
        let length = humantime::parse_duration(&String::from_utf8_lossy(term));
        length.is_ok_and(|length| length.as_secs() > u32::MAX.into())
    };
    let in_one_term = |a: &u8, b: &u8| !a.is_ascii_alphabetic() || b.is_ascii_alphabetic();
    if trimmed.as_bytes().chunk_by(in_one_term).any(is_vast) {
        return Err(refuse(&"it is too long; the most is 366d"));
    }
    let duration = humantime::parse_duration(trimmed).map_err(|error| match error {
        humantime::DurationError::UnknownUnit { unit, .. } if unit.is_empty() => {
            refuse(&"it has no unit")
        }
        humantime::DurationError::UnknownUnit { unit, .. } => {
            refuse(&format_args!("{unit:?} is not a unit"))
        }
        humantime::DurationError::NumberOverflow => refuse(&"it is too long or too precise"),
        other => refuse(&other),
    })?;
    if duration.is_zero() { Ok(duration) } else { check_duration("the duration", duration) }
}

/// Writes a duration to about three digits, as reports do.
///
/// ```
/// let length = std::time::Duration::from_millis(60_234);
/// assert_eq!(heeler::format_duration(length).to_string(), "60.2s");
/// ```
pub fn format_duration(duration: Duration) -> impl fmt::Display {
    Brief(duration)
}

/// Refuses a limit that is too short to measure or too long to ever pass.
pub(crate) fn check_duration(setting: &str, duration: Duration) -> Result<Duration> {
    if (SHORTEST..=LONGEST).contains(&duration) {
        return Ok(duration);
    }
    Err(Error::new(format_args!("{setting} is {}, but must be from 1ms to 366d", Brief(duration))))
}

/// Reads a small UTF-8 file, less its byte order mark.
pub(crate) fn read_text(path: &Path, max_bytes: u64) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(Error::new)?;
    if bytes.len() as u64 > max_bytes {
        return Err(Error::new(format_args!("it is larger than {max_bytes} bytes")));
    }
    let text =
        str::from_utf8(&bytes).map_err(|_| Error::new("it is not UTF-8; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// A duration to about three digits: `220ms`, `60.2s`, `1h 5m`.
pub(crate) struct Brief(pub Duration);

impl fmt::Display for Brief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (millis, seconds) = (self.0.as_millis(), self.0.as_secs());
        let (minutes, hours) = (seconds / 60, seconds / 3600);
        let (major, unit, minor, minor_unit) = match millis {
            0 if self.0.is_zero() => return f.write_str("0s"),
            0 => return write!(f, "{:?}", self.0),
            1..1_000 => return write!(f, "{millis}ms"),
            1_000..10_000 => return write!(f, "{}s", (millis / 10) as f64 / 100.0),
            10_000..120_000 => return write!(f, "{}s", (millis / 100) as f64 / 10.0),
            120_000..3_600_000 => (minutes, 'm', seconds % 60, 's'),
            3_600_000..86_400_000 => (hours, 'h', minutes % 60, 'm'),
            _ => (hours / 24, 'd', hours % 24, 'h'),
        };
        write!(f, "{major}{unit}")?;
        if minor == 0 { Ok(()) } else { write!(f, " {minor}{minor_unit}") }
    }
}

/// Outside text with its control characters spelled out, so that it stays on its line.
pub(crate) struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => f.write_char(c),
        })
    }
}

/// The longest start of `text` that fits in `max_bytes`, cut on a character boundary.
pub(crate) fn truncate(text: &str, max_bytes: usize) -> &str {
    let end = (0..=max_bytes.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    &text[..end.unwrap_or(0)]
}

/// The message of a caught panic.
pub(crate) fn panic_message(payload: &(dyn std::any::Any + Send)) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_back_as_they_print() {
        for text in ["0s", "220ms", "1.5s", "60s", "60.2s", "2m", "5m 30s", "1h 5m", "3d"] {
            assert_eq!(Brief(parse_duration(text).unwrap()).to_string(), text);
        }
    }

    #[test]
    fn refusals_name_the_fault() {
        for (text, fault) in [
            ("5", "\"5\" is not a duration: it has no unit; write 300ms, 1.5s or 2m"),
            ("-1s", "it is negative"),
            ("5M", "units are lower case"),
            ("5parsecs", "\"parsecs\" is not a unit"),
            ("0.0005s", "the duration is 500µs, but must be from 1ms to 366d"),
            ("9999d", "must be from 1ms to 366d"),
            ("99999999999999999999999s", "too long"),
            ("18446744073709551615s 1000ms", "too long"),
            ("", "is not a duration"),
        ] {
            let error = parse_duration(text).unwrap_err().to_string();
            assert!(error.contains(fault), "{text}: {error}");
        }
    }

    #[test]
    fn truncation_keeps_characters_whole() {
        assert_eq!(truncate("a看门狗", 6), "a看");
        assert_eq!(truncate("short", 100), "short");
    }
}
