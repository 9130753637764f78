//! Envoy's stat tree, and the text of its `/stats`.

use std::fmt;

use super::families::{Value, families};
use super::reading::Reading;
use super::roster::plain;
use crate::stats::Histogram;
use crate::watch::MAIN_GROUP;

const PERCENTILES: [f64; 10] = [0.0, 25.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.5, 99.9, 100.0];

pub(super) struct Stat<'a> {
    pub name: String,
    /// For a worker: the name without its number, and the number, which DogStatsD makes a tag.
    pub tagged: Option<(String, &'a str)>,
    pub value: Value<'a>,
}

impl<'a> Stat<'a> {
    fn plain(name: String, value: Value<'a>) -> Self {
        Self { name, tagged: None, value }
    }

    fn of_thread(root: &str, thread: &'a str, leaf: &str, value: Value<'a>) -> Self {
        let number = thread.strip_prefix("worker_").filter(|number| number.parse::<u32>().is_ok());
        let tagged = number.map(|number| (format!("{root}.worker_{leaf}"), number));
        Self { name: format!("{root}.{thread}.{leaf}"), tagged, value }
    }
}

/// Counters and gauges by name, then histograms by name.
pub(super) fn tree(reading: &Reading) -> Vec<Stat<'_>> {
    let counters = |misses, stalls| {
        [("watchdog_miss", Value::Counter(misses)), ("watchdog_mega_miss", Value::Counter(stalls))]
    };
    let mut stats = Vec::new();
    for group in &reading.snapshot.groups {
        for (leaf, value) in counters(group.misses, group.stalls) {
            stats.push(Stat::plain(format!("{}.{leaf}", group.name), value));
        }
    }
    for place in &reading.places {
        for (leaf, value) in counters(place.misses(), place.stalls()) {
            stats.push(Stat::of_thread("server", &place.spelling.segment, leaf, value));
        }
    }
    for each in &reading.loops {
        for (measure, samples) in &each.measures {
            let (leaf, value) =
                (format!("dispatcher.{}", measure.as_str()), Value::Histogram(samples));
            stats.push(match each.spelling.segment.as_str() {
                MAIN_GROUP => Stat::plain(format!("server.{leaf}"), value),
                thread => Stat::of_thread("listener_manager", thread, &leaf, value),
            });
        }
    }
    add_own(reading, &mut stats);
    stats.sort_unstable_by(|a, b| order(a).cmp(&order(b)));
    stats
}

fn order<'a>(stat: &'a Stat<'_>) -> (bool, &'a str) {
    (matches!(stat.value, Value::Histogram(_)), &stat.name)
}

/// Adds what Envoy has no name for, under `heeler.`, with each label as a further part.
fn add_own<'a>(reading: &'a Reading, stats: &mut Vec<Stat<'a>>) {
    let lateness = Value::Histogram(&reading.scanner_lateness);
    stats.push(Stat::plain("heeler.scanner_lateness_us".into(), lateness));
    for family in families(reading) {
        let is_covered = ["build_info", "misses_total", "stalls_total"].contains(&family.name);
        if is_covered || family.name.starts_with("watch_") || family.name.ends_with("_seconds") {
            continue;
        }
        for (labels, value) in family.series {
            let mut name = format!("heeler.{}", family.name.trim_end_matches("_total"));
            for (key, label) in labels {
                let poller =
                    reading.pollers.iter().find(|(name, _)| key == "watch" && name.label == label);
                let part = poller.map_or(label, |(name, _)| &name.segment);
                name.push('.');
                name += &plain(part);
            }
            stats.push(Stat::plain(name, value));
        }
    }
}

pub(super) struct Text<'a>(pub &'a [Stat<'a>]);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Stat { name, value, .. } in self.0 {
            match value {
                Value::Counter(total) => writeln!(f, "{name}: {total}")?,
                Value::Gauge(level) => writeln!(f, "{name}: {level}")?,
                Value::Histogram(samples) if samples.all.count() == 0 => {
                    writeln!(f, "{name}: No recorded values")?
                }
                Value::Histogram(samples) => {
                    write!(f, "{name}:")?;
                    for percent in PERCENTILES {
                        let at = |histogram: &Histogram| match histogram.quantile(percent / 100.0) {
                            Some(value) => value.as_micros().to_string(),
                            None => "nan".to_owned(),
                        };
                        write!(f, " P{percent}({},{})", at(&samples.recent), at(&samples.all))?;
                    }
                    writeln!(f)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{event_loop, histogram, loops, read};
    use super::*;
    use crate::stats::{GroupStats, LoopMeasure, PollerStats};

    #[test]
    fn the_tree_has_envoys_names_in_envoys_order() {
        let mut tokio = event_loop("worker_1", &[], &[]);
        tokio.histograms = vec![(LoopMeasure::BusyStretch, histogram(&[]))];
        let worker = event_loop("worker_0", &[(8, 99), (1_500_465, 1)], &[]);
        let mut snapshot = loops([worker, tokio, event_loop("main_thread", &[], &[])]);
        snapshot.watches[0].misses = 1;
        snapshot.groups =
            vec![GroupStats { name: "workers".into(), misses: 1, ..Default::default() }];
        snapshot.pollers =
            vec![PollerStats { name: "a.b".into(), errors: 2, ..Default::default() }];

        let text = Text(&tree(&read(snapshot))).to_string();
        let (own, envoys): (Vec<_>, Vec<_>) =
            text.lines().partition(|line| line.starts_with("heeler."));
        assert_eq!(
            envoys,
            [
                "server.main_thread.watchdog_mega_miss: 0",
                "server.main_thread.watchdog_miss: 0",
                "server.worker_0.watchdog_mega_miss: 0",
                "server.worker_0.watchdog_miss: 1",
                "server.worker_1.watchdog_mega_miss: 0",
                "server.worker_1.watchdog_miss: 0",
                "workers.watchdog_mega_miss: 0",
                "workers.watchdog_miss: 1",
                "listener_manager.worker_0.dispatcher.loop_duration_us: P0(8,8) P25(8,8) P50(8,8) \
                 P75(8,8) P90(8,8) P95(8,8) P99(8,8) P99.5(1500465,1500465) \
                 P99.9(1500465,1500465) P100(1500465,1500465)",
                "listener_manager.worker_0.dispatcher.poll_delay_us: No recorded values",
                "listener_manager.worker_1.dispatcher.busy_stretch_us: No recorded values",
                "server.dispatcher.loop_duration_us: No recorded values",
                "server.dispatcher.poll_delay_us: No recorded values",
            ]
        );
        for line in
            ["heeler.watches.workers.stalled: 0", "heeler.poller_rounds.a_b_108bf50c.error: 2"]
        {
            assert!(own.contains(&line), "{line} is not in {own:#?}");
        }
    }
}
