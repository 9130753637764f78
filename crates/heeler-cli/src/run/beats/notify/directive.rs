//! Reading an `sd_notify` message.

use std::time::Duration;

/// What a limit that a job sets for itself is cut to.
pub const LONGEST_LIMIT: Duration = Duration::from_secs(366 * 24 * 3600);

/// A line of a message that means something to us.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Directive<'a> {
    /// `READY=1` or `WATCHDOG=1`.
    Beat,
    /// `WATCHDOG=trigger`.
    Trigger,
    /// `WATCHDOG_USEC=`.
    Grace(Duration),
    /// `EXTEND_TIMEOUT_USEC=`.
    Extend(Duration),
    Stopping,
    Status(&'a str),
}

impl<'a> Directive<'a> {
    /// As in systemd, a message may end in a NUL, but one with a NUL inside is dropped whole.
    pub fn parse_all(message: &'a [u8]) -> impl Iterator<Item = Self> {
        let message = message.strip_suffix(b"\0").unwrap_or(message);
        let message = if message.contains(&0) { &[] } else { message };
        message.split(|&byte| byte == b'\n').filter_map(Self::parse)
    }

    fn parse(line: &'a [u8]) -> Option<Self> {
        let (key, value) = str::from_utf8(line).ok()?.trim_end_matches('\r').split_once('=')?;
        let length = || Some(Duration::from_micros(value.parse().ok()?).min(LONGEST_LIMIT));
        match (key, value) {
            ("READY" | "WATCHDOG", "1") => Some(Self::Beat),
            ("WATCHDOG", "trigger") => Some(Self::Trigger),
            // Zero switches systemd's watchdog off.
            ("WATCHDOG_USEC", _) => length()
                .map(|grace| Self::Grace(if grace.is_zero() { LONGEST_LIMIT } else { grace })),
            ("EXTEND_TIMEOUT_USEC", _) => length().map(Self::Extend),
            ("STOPPING", "1") => Some(Self::Stopping),
            ("STATUS", _) => Some(Self::Status(value)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::Directive::*;
    use super::*;

    /// Lines whose meaning is known, near misses among them.
    const LINES: [(&[u8], Option<Directive>); 20] = [
        (b"READY=1", Some(Beat)),
        (b"WATCHDOG=1", Some(Beat)),
        (b"WATCHDOG=1\r", Some(Beat)),
        (b"WATCHDOG=trigger", Some(Trigger)),
        (b"WATCHDOG_USEC=1500", Some(Grace(Duration::from_micros(1500)))),
        (b"WATCHDOG_USEC=0", Some(Grace(LONGEST_LIMIT))),
        (b"EXTEND_TIMEOUT_USEC=18446744073709551615", Some(Extend(LONGEST_LIMIT))),
        (b"STOPPING=1", Some(Stopping)),
        (b"STATUS=WATCHDOG=1", Some(Status("WATCHDOG=1"))),
        (b"STATUS=", Some(Status(""))),
        (b"STATUS=\xff", None),
        (b"", None),
        (b"BARRIER=1", None),
        (b"WATCHDOG=10", None),
        (b"WATCHDOG", None),
        (b" WATCHDOG=1", None),
        (b"X_WATCHDOG=1", None),
        (b"READY=0", None),
        (b"WATCHDOG_USEC=-1", None),
        (b"WATCHDOG_USEC=18446744073709551616", None),
    ];

    fn compose(random: &mut Rng) -> (Vec<u8>, Vec<Directive<'static>>) {
        let chosen: Vec<_> =
            (0..random.usize(..8)).map(|_| random.choice(LINES).unwrap()).collect();
        let mut message = chosen.iter().map(|line| line.0).collect::<Vec<_>>().join(&b'\n');
        message.extend(random.choice([&b""[..], b"\n", b"\0", b"\n\0"]).unwrap());
        (message, chosen.iter().filter_map(|line| line.1).collect())
    }

    #[test]
    fn seeded_messages_mean_what_their_lines_do() {
        for seed in 0..testkit::rounds(5_000) {
            let (message, meaning) = compose(&mut Rng::with_seed(seed));
            assert_eq!(Directive::parse_all(&message).collect::<Vec<_>>(), meaning, "seed {seed}");
        }
    }

    #[test]
    fn seeded_damage_forges_no_beat_and_no_limit_out_of_range() {
        for seed in 0..testkit::rounds(20_000) {
            let random = &mut Rng::with_seed(seed);
            let (mut message, _) = compose(random);
            for _ in 0..random.usize(1..6) {
                let start = random.usize(..=message.len());
                let end = message.len().min(start + random.usize(..3));
                let telling = random.choice(*b"\n\r\0=019-").unwrap();
                let byte = if random.bool() { telling } else { random.u8(..) };
                message.splice(start..end, std::iter::repeat_n(byte, random.usize(..3)));
            }

            let text = String::from_utf8_lossy(&message);
            let lines = text.split('\n').map(|line| line.trim_end_matches(['\r', '\0']));
            let mut beats = lines.filter(|line| ["READY=1", "WATCHDOG=1"].contains(line));
            let has_inner_nul = message.iter().rev().skip(1).any(|&byte| byte == 0);
            for directive in Directive::parse_all(&message) {
                let is_sound = match directive {
                    Beat => beats.next().is_some(),
                    Grace(grace) => !grace.is_zero() && grace <= LONGEST_LIMIT,
                    Extend(limit) => limit <= LONGEST_LIMIT,
                    Status(status) => !status.contains(['\n', '\0']),
                    Trigger => text.contains("WATCHDOG=trigger"),
                    Stopping => text.contains("STOPPING=1"),
                };
                assert!(is_sound && !has_inner_nul, "seed {seed}: {directive:?} from {text:?}");
            }
        }
    }
}
