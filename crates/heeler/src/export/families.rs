//! The list of metrics, by Prometheus's conventions and in no particular format.

use std::collections::{BTreeMap, HashMap};

use super::measure::{Meaning, meaning};
use super::reading::{Reading, Samples, breaker_word};
use super::roster::{Census, Place, STATES};
use crate::stats::{Breaker, GroupStats, PollerStats, SinkStats, WatchState};

pub(super) type Labels<'a> = Vec<(&'static str, &'a str)>;

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Counter(u64),
    Gauge(f64),
    Histogram(&'a Samples),
}

pub(super) struct Family<'a> {
    /// Without the prefix `heeler_`.
    pub name: &'static str,
    pub help: &'static str,
    /// All of one kind, and never empty.
    pub series: Vec<(Labels<'a>, Value<'a>)>,
}

pub(super) fn families(reading: &Reading) -> Vec<Family<'_>> {
    let mut list = List(Vec::new());
    list.process(reading);
    list.groups(reading);
    list.watches(&reading.places);
    list.loops(reading);
    list.pollers(reading);
    list.locks(reading);
    list.alerts(&reading.snapshot.alerts);
    list.0
}

fn count<'a>(now: u64) -> Value<'a> {
    Value::Gauge(now as f64)
}

struct List<'a>(Vec<Family<'a>>);

impl<'a> List<'a> {
    fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        series: impl IntoIterator<Item = (Labels<'a>, Value<'a>)>,
    ) {
        let series: Vec<_> = series.into_iter().collect();
        if !series.is_empty() {
            self.0.push(Family { name, help, series });
        }
    }

    fn one(&mut self, name: &'static str, help: &'static str, value: Value<'a>) {
        self.add(name, help, [(Vec::new(), value)]);
    }

    fn process(&mut self, reading: &'a Reading) {
        let (health, scanner) = (&reading.health, &reading.snapshot.scanner);
        let version = vec![("version", env!("CARGO_PKG_VERSION"))];
        self.add("build_info", "The version of heeler.", [(version, count(1))]);
        self.one("live", "Whether /healthz passes.", count(health.is_live().into()));
        self.one("ready", "Whether /readyz passes.", count(health.is_ready().into()));
        self.one(
            "scanner_up",
            "Whether the scanner answered within a second.",
            count((!health.scanner_silent).into()),
        );
        self.one(
            "scanner_lateness_seconds",
            "How late the scanner woke.",
            Value::Histogram(&reading.scanner_lateness),
        );
        self.one(
            "pauses_total",
            "Times the whole process was frozen.",
            Value::Counter(scanner.pauses),
        );
        self.one(
            "dropped_events_total",
            "Events that a full queue turned away.",
            Value::Counter(scanner.dropped_events),
        );
        self.one(
            "failed_actions_total",
            "Actions and callbacks that failed.",
            Value::Counter(scanner.failed_actions),
        );
    }

    fn groups(&mut self, reading: &'a Reading) {
        let groups = &reading.snapshot.groups;
        let each = |field: fn(&GroupStats) -> u64| {
            groups
                .iter()
                .map(move |group| (vec![("group", &*group.name)], Value::Counter(field(group))))
        };
        self.add("misses_total", "Silences past the first threshold.", each(|group| group.misses));
        self.add("stalls_total", "Silences past the second threshold.", each(|group| group.stalls));
        self.add(
            "deaths_total",
            "Watches that ended without finishing.",
            each(|group| group.deaths),
        );

        let mut by_group = HashMap::<&str, Census>::new();
        for run in reading.snapshot.watches.chunk_by(|a, b| a.group == b.group) {
            let census = by_group.entry(&run[0].group).or_default();
            run.iter().for_each(|watch| census.add(watch.state));
        }
        let by_state = groups.iter().flat_map(|group| {
            let census = by_group.get(&*group.name).copied().unwrap_or_default();
            STATES.map(|state| {
                (vec![("group", &*group.name), ("state", state.as_str())], count(census.of(state)))
            })
        });
        self.add("watches", "Watches by state.", by_state);
        let unlabelled = STATES
            .map(|state| (vec![("state", state.as_str())], count(reading.unlabelled.of(state))));
        self.add("unlabelled_watches", "Watches past the limit on names with series.", unlabelled);
    }

    fn watches(&mut self, places: &'a [Place]) {
        let each = |value: fn(&Place) -> Option<Value<'a>>| {
            places.iter().filter_map(move |place| {
                Some((vec![("watch", &*place.spelling.label)], value(place)?))
            })
        };
        let silent = each(|place| Some(Value::Gauge(place.worst?.0.as_secs_f64())));
        self.add("watch_silent_seconds", "Time since the last beat.", silent);
        let limit = each(|place| Some(Value::Gauge(place.worst?.1.as_secs_f64())));
        self.add("watch_limit_seconds", "The silence at which the watch stalls.", limit);
        let stalled = each(|place| Some(count(place.census.of(WatchState::Stalled))));
        self.add("watch_stalled", "Watches of this name that are stalled.", stalled);
        let failing = each(|place| Some(count(place.census.of(WatchState::Failing))));
        self.add("watch_failing", "Watches of this name whose every round fails.", failing);
        let dead = each(|place| Some(count(place.census.of(WatchState::Dead))));
        self.add("watch_dead", "Whether a watch of this name died and was not replaced.", dead);
        let misses = each(|place| Some(Value::Counter(place.misses())));
        self.add("watch_misses_total", "Silences past the first threshold.", misses);
        let stalls = each(|place| Some(Value::Counter(place.stalls())));
        self.add("watch_stalls_total", "Silences past the second threshold.", stalls);
    }

    fn loops(&mut self, reading: &'a Reading) {
        let mut by_metric = BTreeMap::<_, Vec<_>>::new();
        for each in &reading.loops {
            for (measure, samples) in &each.measures {
                let Meaning { metric, help, .. } = meaning(*measure);
                let series = (vec![("watch", &*each.spelling.label)], Value::Histogram(samples));
                by_metric.entry((metric, help)).or_default().push(series);
            }
        }
        by_metric.into_iter().for_each(|((name, help), series)| self.add(name, help, series));
    }

    fn pollers(&mut self, reading: &'a Reading) {
        let pollers =
            || reading.pollers.iter().map(|(spelling, stats)| (("watch", &*spelling.label), stats));
        let rounds = pollers().flat_map(|(name, stats)| {
            [("success", stats.successes), ("error", stats.errors), ("panic", stats.panics)]
                .map(|(outcome, rounds)| (vec![name, ("outcome", outcome)], Value::Counter(rounds)))
        });
        self.add("poller_rounds_total", "Rounds by outcome.", rounds);
        let breakers = pollers().flat_map(|(name, stats)| {
            [Breaker::Closed, Breaker::Open, Breaker::HalfOpen].map(|state| {
                (vec![name, ("state", breaker_word(state))], count((stats.breaker == state).into()))
            })
        });
        self.add("poller_breaker_state", "1 for the state that the breaker is in.", breakers);
        let each = |value: fn(&PollerStats) -> Value<'a>| {
            pollers().map(move |(name, stats)| (vec![name], value(stats)))
        };
        let restarts = each(|stats| Value::Counter(stats.restarts));
        self.add("poller_restarts_total", "Rounds given up after a stall.", restarts);
        let standby = each(|stats| count(stats.standby.into()));
        self.add("poller_standby", "Whether it waits for another instance's lock.", standby);
    }

    fn locks(&mut self, reading: &Reading) {
        let locks = &reading.snapshot.locks;
        self.one("locks_held", "Locks held now.", count(locks.held));
        self.one("lock_waiters", "Callers waiting for a lock now.", count(locks.waiting));
        self.one("locks_acquired_total", "Acquisitions.", Value::Counter(locks.acquired));
        self.one(
            "lock_waits_total",
            "Acquisitions that had to wait.",
            Value::Counter(locks.waited),
        );
        self.one("locks_lost_total", "Locks lost while still wanted.", Value::Counter(locks.lost));
    }

    fn alerts(&mut self, sinks: &'a [SinkStats]) {
        let each = |field: fn(&SinkStats) -> u64| {
            sinks.iter().map(move |sink| (vec![("sink", &*sink.name)], Value::Counter(field(sink))))
        };
        self.add("alerts_sent_total", "Alerts delivered.", each(|sink| sink.sent));
        self.add("alerts_failed_total", "Alerts given up on or dropped.", each(|sink| sink.failed));
    }
}
