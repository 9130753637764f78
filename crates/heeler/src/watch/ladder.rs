//! The thresholds that one silence climbs through. Every comparison is strict, as in Envoy.

use std::time::Duration;

use super::clock::{Nanos, nanos};

/// A threshold that is never passed.
pub(super) const OFF: Nanos = Nanos::MAX;

/// How long before the first report a thread is sampled, to measure its CPU use.
const SAMPLE_LEAD: Nanos = nanos(Duration::from_millis(250));
const FIRST_REMINDER: Nanos = nanos(Duration::from_secs(30));
const MAX_REMINDERS: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Limits {
    pub miss: Nanos,
    pub stall: Nanos,
    pub multikill: Nanos,
    pub kill: Nanos,
}

impl Limits {
    pub fn first(&self) -> Nanos {
        self.miss.min(self.stall).min(self.multikill).min(self.kill)
    }

    /// The same steps, moved so that the first is at `first`.
    pub fn starting_at(self, first: Nanos) -> Self {
        let shift = |limit| if limit == OFF { OFF } else { limit - self.first() + first };
        Self {
            miss: shift(self.miss),
            stall: shift(self.stall),
            multikill: shift(self.multikill),
            kill: shift(self.kill),
        }
    }
}

/// The rungs that fire once. The fatal thresholds are not among them: they hold until acted on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rung {
    /// A report is near.
    Suspect,
    Miss,
    Stall,
    Reminder,
}

const RUNGS: [Rung; 4] = [Rung::Suspect, Rung::Miss, Rung::Stall, Rung::Reminder];

/// How far the present silence has climbed. A beat replaces it with the default.
#[derive(Clone, Copy, Default)]
pub(super) struct Ladder {
    /// How often each rung has fired.
    fired: [u8; 4],
}

impl Ladder {
    pub fn has_passed(&self, rung: Rung) -> bool {
        self.fired[rung as usize] > 0
    }

    /// The next rung that a silence of `age` has newly passed.
    #[inline]
    pub fn poll_rung(&mut self, age: Nanos, limits: &Limits) -> Option<Rung> {
        let rung = RUNGS.into_iter().find(|&rung| age > self.threshold(rung, limits))?;
        self.fired[rung as usize] += 1;
        Some(rung)
    }

    /// The least age above `age` at which there is something to do.
    #[inline]
    pub fn next_age(&self, age: Nanos, limits: &Limits) -> Nanos {
        let rungs = RUNGS.map(|rung| self.threshold(rung, limits));
        let ahead = rungs.into_iter().chain([limits.multikill, limits.kill]);
        ahead.filter(|&limit| limit >= age).min().unwrap_or(OFF).saturating_add(1)
    }

    #[inline]
    fn threshold(&self, rung: Rung, limits: &Limits) -> Nanos {
        match (rung, self.fired[rung as usize]) {
            (Rung::Suspect, 0) => limits.first() - (limits.first() / 2).min(SAMPLE_LEAD),
            (Rung::Miss, 0) => limits.miss,
            (Rung::Stall, 0) => limits.stall,
            (Rung::Reminder, sent @ ..MAX_REMINDERS) => {
                limits.stall.max(FIRST_REMINDER).saturating_mul(2 << sent)
            }
            _ => OFF,
        }
    }
}
