//! Snapshots for the unit tests.

use std::time::{Duration, Instant};

use super::reading::{Reader, Reading};
use crate::stats::{
    Health, Histogram, LoopMeasure, LoopStats, Recorder, Snapshot, WatchState, WatchStats,
};
use crate::watch::{DEFAULT_GROUP, WORKER_GROUP};

pub fn watch(name: &str, state: WatchState) -> WatchStats {
    WatchStats {
        name: name.into(),
        group: DEFAULT_GROUP.into(),
        state,
        silent: Duration::from_millis(250),
        limit: Duration::from_secs(1),
        misses: 0,
        stalls: 0,
    }
}

pub fn watches(watches: impl IntoIterator<Item = WatchStats>) -> Snapshot {
    Snapshot { watches: watches.into_iter().collect(), ..Snapshot::default() }
}

/// Running watches with distinct names.
pub fn crowd(prefix: &str, count: usize) -> Snapshot {
    watches((0..count).map(|index| watch(&format!("{prefix} {index}"), WatchState::Running)))
}

/// From pairs of microseconds and the number of such samples.
pub fn histogram(samples: &[(u64, u64)]) -> Histogram {
    let recorder = Recorder::default();
    for &(micros, count) in samples {
        (0..count).for_each(|_| recorder.record(Duration::from_micros(micros)));
    }
    recorder.snapshot()
}

pub fn event_loop(name: &str, turns: &[(u64, u64)], delays: &[(u64, u64)]) -> LoopStats {
    let histograms = vec![
        (LoopMeasure::LoopDuration, histogram(turns)),
        (LoopMeasure::PollDelay, histogram(delays)),
    ];
    LoopStats { name: name.into(), group: WORKER_GROUP.into(), histograms }
}

/// Event loops, each with its running watch.
pub fn loops(loops: impl IntoIterator<Item = LoopStats>) -> Snapshot {
    let loops: Vec<_> = loops.into_iter().collect();
    let each = loops.iter().map(|stats| watch(&stats.name, WatchState::Running));
    Snapshot { watches: each.collect(), loops, ..Snapshot::default() }
}

pub fn read(snapshot: Snapshot) -> Reading {
    Reader::default().digest(snapshot, Health::default(), Instant::now())
}
