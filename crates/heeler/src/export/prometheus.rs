//! Prometheus's text format, version 0.0.4.

use std::fmt::{self, Write};
use std::time::Duration;

use super::families::{Family, Value};
use crate::stats::Histogram;

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Bucket edges as powers of two microseconds, where the recorded buckets have exact edges too.
/// They are closest from a millisecond to a second, where a loop goes from fine to stuck.
const EDGES: [u32; 16] = [4, 6, 8, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 22, 24];

pub(super) struct Text<'a>(pub &'a [Family<'a>]);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Family { name, help, series } in self.0 {
            let kind = match series[0].1 {
                Value::Counter(_) => "counter",
                Value::Gauge(_) => "gauge",
                Value::Histogram(_) => "histogram",
            };
            writeln!(f, "# HELP heeler_{name} {help}\n# TYPE heeler_{name} {kind}")?;
            for (labels, value) in series {
                match value {
                    Value::Counter(total) => writeln!(f, "heeler_{name}{} {total}", Set(labels))?,
                    Value::Gauge(level) => writeln!(f, "heeler_{name}{} {level}", Set(labels))?,
                    Value::Histogram(samples) => write_histogram(f, name, labels, &samples.all)?,
                }
            }
        }
        Ok(())
    }
}

fn write_histogram(
    f: &mut fmt::Formatter<'_>,
    name: &str,
    labels: &[(&str, &str)],
    histogram: &Histogram,
) -> fmt::Result {
    let mut write_bucket = |edge: &str, count: u64| {
        writeln!(f, "heeler_{name}_bucket{} {count}", Set(&[labels, &[("le", edge)]].concat()))
    };
    let (mut buckets, mut below) = (histogram.buckets().peekable(), 0);
    for micros in EDGES.map(|power| 1 << power) {
        while let Some((_, count)) =
            buckets.next_if(|&(bound, _)| bound <= Duration::from_micros(micros))
        {
            below += count;
        }
        write_bucket(&(micros as f64 / 1e6).to_string(), below)?;
    }
    write_bucket("+Inf", histogram.count())?;
    writeln!(f, "heeler_{name}_sum{} {}", Set(labels), histogram.sum().as_secs_f64())?;
    writeln!(f, "heeler_{name}_count{} {}", Set(labels), histogram.count())
}

struct Set<'a>(&'a [(&'a str, &'a str)]);

impl fmt::Display for Set<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (key, value)) in self.0.iter().enumerate() {
            write!(f, "{}{key}=\"", if index == 0 { '{' } else { ',' })?;
            value.chars().try_for_each(|c| match c {
                '\\' | '"' => write!(f, "\\{c}"),
                '\n' => f.write_str("\\n"),
                _ => f.write_char(c),
            })?;
            f.write_char('"')?;
        }
        if self.0.is_empty() { Ok(()) } else { f.write_char('}') }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::io::Write;
    use std::process::Command;

    use super::super::families::families;
    use super::super::fixtures::{event_loop, histogram, loops, read};
    use super::*;
    use crate::stats::{Breaker, GroupStats, LoopMeasure, PollerStats, SinkStats};

    /// Every family, with two loops and two pollers that share an awkward name.
    fn everything() -> String {
        let name = "a \"b\" \\";
        let mut first = event_loop(name, &[(16, 1), (17, 2), (30_000_000, 1)], &[(5, 1)]);
        use LoopMeasure::*;
        let tokio = [BusyStretch, MeanBusyStretch, LongTurn, RunQueueWait];
        first.histograms.extend(tokio.map(|measure| (measure, histogram(&[(100, 1)]))));
        let mut snapshot = loops([first, event_loop(name, &[(1_024, 1)], &[])]);
        let poller =
            |breaker| PollerStats { name: name.into(), errors: 2, breaker, ..Default::default() };
        snapshot.pollers = vec![poller(Breaker::Closed), poller(Breaker::Open)];
        snapshot.groups =
            vec![GroupStats { name: "default".into(), stalls: 7, ..Default::default() }];
        snapshot.alerts = vec![SinkStats { name: "slack".into(), sent: 3, failed: 1 }];
        snapshot.locks.lost = 5;
        Text(&families(&read(snapshot))).to_string()
    }

    #[test]
    fn figures_are_summed_by_name_and_buckets_accumulate() {
        let text = everything().replace(r#""a \"b\" \\""#, "NAME");
        for line in [
            r#"heeler_loop_duration_seconds_bucket{watch=NAME,le="0.000016"} 1"#,
            r#"heeler_loop_duration_seconds_bucket{watch=NAME,le="0.000064"} 3"#,
            r#"heeler_loop_duration_seconds_bucket{watch=NAME,le="0.001024"} 4"#,
            r#"heeler_loop_duration_seconds_bucket{watch=NAME,le="16.777216"} 4"#,
            r#"heeler_loop_duration_seconds_bucket{watch=NAME,le="+Inf"} 5"#,
            r#"heeler_loop_duration_seconds_sum{watch=NAME} 30.001074"#,
            r#"heeler_poller_rounds_total{watch=NAME,outcome="error"} 4"#,
            r#"heeler_poller_breaker_state{watch=NAME,state="open"} 1"#,
            r#"heeler_watch_silent_seconds{watch=NAME} 0.25"#,
            r#"heeler_watches{group="default",state="running"} 2"#,
            r#"heeler_stalls_total{group="default"} 7"#,
            r#"heeler_alerts_failed_total{sink="slack"} 1"#,
            "heeler_locks_lost_total 5",
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in\n{text}");
        }
        let mut seen = HashSet::new();
        for line in text.lines() {
            assert!(seen.insert(line.rsplit_once(' ').unwrap().0), "{line} is there twice");
        }
    }

    #[test]
    fn promtool_accepts_every_family() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(everything().as_bytes()).unwrap();
        let check = Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(file.reopen().unwrap())
            .output();
        let check = check.expect("promtool, from the package prometheus, must be on PATH");
        assert!(check.status.success(), "{}", String::from_utf8_lossy(&check.stderr));
    }

    #[test]
    fn the_manual_lists_every_family_and_the_rules_use_no_other() {
        let read = |path| {
            std::fs::read_to_string(format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
        };
        let (text, manual) = (everything(), read("docs/monitoring.md"));
        for family in
            text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        {
            assert!(manual.contains(&format!("`{family}`")), "{family}");
        }
        let words = |text: &str| -> HashSet<String> {
            let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            words.filter(|word| word.starts_with("heeler_")).map(str::to_owned).collect()
        };
        assert_eq!(
            &words(&read("deploy/prometheus/heeler.rules.yml")) - &words(&text),
            HashSet::new()
        );
    }
}
