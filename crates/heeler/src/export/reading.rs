//! A snapshot made ready for export: one entry for each name, and a bounded number of names.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::measure::meaning;
use super::roster::{Census, Place, Roster, Spelling};
use crate::Watchdog;
use crate::stats::{Breaker, Health, Histogram, LoopMeasure, PollerStats, Snapshot};

/// Recent samples are those of the last one to two such periods.
const PERIOD: Duration = Duration::from_secs(30);

/// A histogram since its start, and over the reader's window.
#[derive(Debug, Default)]
pub(super) struct Samples {
    pub all: Histogram,
    pub recent: Histogram,
}

/// The event loops of one name.
pub(super) struct Loop {
    pub name: Arc<str>,
    pub spelling: Arc<Spelling>,
    pub measures: Vec<(LoopMeasure, Samples)>,
}

pub(super) struct Reading {
    pub snapshot: Snapshot,
    pub health: Health,
    pub places: Vec<Place>,
    pub unlabelled: Census,
    pub loops: Vec<Loop>,
    pub pollers: Vec<(Arc<Spelling>, PollerStats)>,
    pub scanner_lateness: Samples,
    /// How far back recent samples go. `None` is to the start.
    pub window: Option<Duration>,
}

#[derive(Default)]
struct Checkpoint {
    time: Option<Instant>,
    loops: HashMap<(Arc<str>, LoopMeasure), Histogram>,
    scanner_lateness: Histogram,
}

impl Checkpoint {
    fn of(snapshot: &Snapshot, now: Instant) -> Self {
        let mut loops = HashMap::<_, Histogram>::new();
        for stats in &snapshot.loops {
            for (measure, histogram) in &stats.histograms {
                loops.entry((stats.name.clone(), *measure)).or_default().merge(histogram);
            }
        }
        Self { time: Some(now), loops, scanner_lateness: snapshot.scanner.lateness.clone() }
    }
}

/// What one consumer remembers between readings.
pub(super) struct Reader {
    roster: Roster,
    period: Duration,
    older: Checkpoint,
    newer: Checkpoint,
}

impl Default for Reader {
    fn default() -> Self {
        let (older, newer) = Default::default();
        Self { roster: Roster::default(), period: PERIOD, older, newer }
    }
}

impl Reader {
    /// A reader whose recent samples are exactly those since its previous reading.
    pub fn per_interval() -> Self {
        Self { period: Duration::ZERO, ..Self::default() }
    }

    pub fn read(&mut self, dog: &Watchdog) -> Reading {
        self.digest(dog.snapshot(), dog.health(), Instant::now())
    }

    /// Keeps the window short while nobody reads, without the cost of listing the watches.
    pub fn keep_up(&mut self, dog: &Watchdog) {
        let mut snapshot = Snapshot::default();
        dog.hub().report(&mut snapshot);
        self.move_window(&snapshot, Instant::now());
    }

    fn move_window(&mut self, snapshot: &Snapshot, now: Instant) {
        if self.newer.time.is_none_or(|time| now.saturating_duration_since(time) >= self.period) {
            self.older = std::mem::replace(&mut self.newer, Checkpoint::of(snapshot, now));
        }
    }

    pub fn digest(&mut self, snapshot: Snapshot, health: Health, now: Instant) -> Reading {
        let unlabelled = self.roster.update(&snapshot, now);
        self.move_window(&snapshot, now);
        let totals = Checkpoint::of(&snapshot, now);
        Reading {
            health,
            places: self.roster.places(),
            unlabelled,
            loops: self.loops(totals.loops),
            pollers: self.pollers(&snapshot.pollers),
            scanner_lateness: split(totals.scanner_lateness, Some(&self.older.scanner_lateness)),
            window: self.older.time.map(|time| now.saturating_duration_since(time)),
            snapshot,
        }
    }

    fn loops(&self, totals: HashMap<(Arc<str>, LoopMeasure), Histogram>) -> Vec<Loop> {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for (key, all) in totals {
            let samples = split(all, self.older.loops.get(&key));
            by_name.entry(key.0).or_default().push((key.1, samples));
        }
        let labelled = by_name.into_iter().filter_map(|(name, mut measures)| {
            measures.sort_by_key(|(measure, _)| (meaning(*measure).aspect, measure.as_str()));
            Some(Loop { spelling: self.roster.spelling(&name)?, name, measures })
        });
        let mut loops: Vec<_> = labelled.collect();
        loops.sort_by(|a, b| natural_order(&a.name).cmp(&natural_order(&b.name)));
        loops
    }

    fn pollers(&self, pollers: &[PollerStats]) -> Vec<(Arc<Spelling>, PollerStats)> {
        let mut by_name = BTreeMap::<_, PollerStats>::new();
        for poller in pollers {
            let sum = by_name.entry(&poller.name).and_modify(|sum| {
                sum.successes += poller.successes;
                sum.errors += poller.errors;
                sum.panics += poller.panics;
                sum.restarts += poller.restarts;
                sum.standby &= poller.standby;
                if sum.breaker == Breaker::Closed || poller.breaker == Breaker::Open {
                    sum.breaker = poller.breaker;
                }
            });
            sum.or_insert_with(|| poller.clone());
        }
        by_name
            .into_iter()
            .filter_map(|(name, sum)| Some((self.roster.spelling(name)?, sum)))
            .collect()
    }
}

fn split(all: Histogram, earlier: Option<&Histogram>) -> Samples {
    // Fewer samples than before mean that a new loop has taken the name.
    let earlier = earlier.filter(|earlier| earlier.count() <= all.count());
    Samples { recent: earlier.map_or_else(|| all.clone(), |earlier| all.since(earlier)), all }
}

/// A sort key that puts `worker_2` before `worker_10`.
pub(super) fn natural_order(name: &str) -> (&str, usize, &str) {
    let (stem, number) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    (stem, number.len(), number)
}

pub(super) fn breaker_word(breaker: Breaker) -> &'static str {
    match breaker {
        Breaker::Closed => "closed",
        Breaker::Open => "open",
        Breaker::HalfOpen => "half_open",
    }
}

/// What stands for a histogram where its buckets cannot go.
pub(super) const SUMMARY: [(&str, f64); 4] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)];

/// Zero where there are no samples.
pub(super) fn quantile(histogram: &Histogram, share: f64) -> Duration {
    histogram.quantile(share).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{event_loop, loops, read};
    use super::*;

    #[test]
    fn old_samples_leave_the_window_and_stay_in_the_total() {
        let (mut reader, start) = (Reader::default(), Instant::now());
        let mut counts_at = |seconds, turns| {
            let snapshot = loops([event_loop("worker_0", &[(10, turns)], &[])]);
            let reading =
                reader.digest(snapshot, Health::default(), start + Duration::from_secs(seconds));
            let samples = &reading.loops[0].measures[0].1;
            (samples.recent.count(), samples.all.count())
        };
        assert_eq!(counts_at(0, 100), (100, 100));
        assert_eq!(counts_at(10, 110), (110, 110));
        assert_eq!(counts_at(30, 130), (30, 130));
        assert_eq!(counts_at(59, 159), (59, 159));
        assert_eq!(counts_at(60, 160), (30, 160));
        assert_eq!(counts_at(61, 5), (5, 5), "a new loop took the name");
    }

    #[test]
    fn loops_of_one_name_are_merged_and_numbers_sort_as_numbers() {
        let names = ["worker_10", "worker_2", "worker_2"];
        let reading = read(loops(names.map(|name| event_loop(name, &[(10, 3)], &[]))));
        let each = reading.loops.iter().map(|each| (&*each.name, each.measures[0].1.all.count()));
        assert_eq!(each.collect::<Vec<_>>(), [("worker_2", 6), ("worker_10", 3)]);
    }
}
