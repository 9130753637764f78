//! What each histogram of an event loop is evidence of, and what it is called.

use serde::Serialize;

use crate::stats::LoopMeasure;

/// The question that a measure answers, in the order in which they are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Aspect {
    /// Does the loop do too much in one turn?
    Turns,
    /// Does it ever run out of work?
    Load,
    /// Does the system wake it late?
    Lateness,
}

pub(super) struct Meaning {
    pub aspect: Aspect,
    /// Its name for Prometheus, without the prefix.
    pub metric: &'static str,
    pub title: &'static str,
    pub help: &'static str,
}

pub(super) fn meaning(measure: LoopMeasure) -> Meaning {
    let (aspect, metric, title, help) = match measure {
        LoopMeasure::LoopDuration => {
            (Aspect::Turns, "loop_duration_seconds", "Turns", "A loop's work between two polls.")
        }
        LoopMeasure::PollDelay => (
            Aspect::Lateness,
            "poll_delay_seconds",
            "Late wake-ups",
            "How far a loop's poll outlasted its timeout.",
        ),
        LoopMeasure::LongTurn => (
            Aspect::Turns,
            "long_turn_seconds",
            "Long turns",
            "A Tokio worker's time away from its event loop, when that spanned two scans or more.",
        ),
        LoopMeasure::BusyStretch => (
            Aspect::Load,
            "busy_stretch_seconds",
            "Busy stretches",
            "A Tokio worker's time from waking up until it ran out of work.",
        ),
        LoopMeasure::MeanBusyStretch => (
            Aspect::Load,
            "mean_busy_stretch_seconds",
            "Mean busy stretch",
            "A Tokio worker's time from waking up until it ran out of work, as a mean for each scan.",
        ),
        LoopMeasure::RunQueueWait => (
            Aspect::Lateness,
            "run_queue_wait_seconds",
            "Mean wait for a core",
            "A runnable Tokio worker's wait for a core, as a mean for each half second.",
        ),
    };
    Meaning { aspect, metric, title, help }
}
