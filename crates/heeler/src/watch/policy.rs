use std::time::Duration;

use super::Action;
use crate::text::check_duration;
use crate::{Error, EventKind, Result};

/// Each action has a thread.
const MAX_ACTIONS: usize = 32;

/// The thresholds and actions that a group of watches shares. The defaults are Envoy's.
///
/// ```
/// use std::time::Duration;
/// use heeler::{Action, Config, EventKind, Policy, Watchdog};
///
/// let workers = Policy::default()
///     .kill(Duration::from_secs(10))
///     .action(EventKind::Stall, Action::profile("profiles"));
/// let dog = Watchdog::builder().config(Config::default().workers(workers)).start()?;
/// # Ok::<(), heeler::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Policy {
    pub(crate) miss: Duration,
    pub(crate) stall: Duration,
    pub(crate) kill: Duration,
    pub(crate) kill_jitter: Duration,
    pub(crate) multikill: Duration,
    pub(crate) multikill_percent: f64,
    pub(crate) actions: Vec<(EventKind, Action)>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            miss: Duration::from_millis(200),
            stall: Duration::from_secs(1),
            kill: Duration::ZERO,
            kill_jitter: Duration::ZERO,
            multikill: Duration::ZERO,
            multikill_percent: 0.0,
            actions: Vec::new(),
        }
    }
}

impl Policy {
    /// The silence that is counted and reported. 200 ms by default.
    pub fn miss(mut self, silence: Duration) -> Self {
        self.miss = silence;
        self
    }

    /// The silence that raises an alert: Envoy's `megamiss_timeout`. 1 s by default.
    pub fn stall(mut self, silence: Duration) -> Self {
        self.stall = silence;
        self
    }

    /// The silence of any one watch that aborts the process. Zero, the default, is off.
    pub fn kill(mut self, silence: Duration) -> Self {
        self.kill = silence;
        self
    }

    /// Lengthens the kill limit by up to this much, drawn once at start-up, so that a fleet does
    /// not die all at once. Zero by default.
    pub fn kill_jitter(mut self, most: Duration) -> Self {
        self.kill_jitter = most;
        self
    }

    /// The silence of several watches at once that aborts the process. Zero, the default, is off.
    pub fn multikill(mut self, silence: Duration) -> Self {
        self.multikill = silence;
        self
    }

    /// The percentage of the group's watches that a multikill takes. It always takes at least two.
    pub fn multikill_threshold(mut self, percent: f64) -> Self {
        self.multikill_percent = percent;
        self
    }

    /// Adds an action for a `Miss`, `Stall`, `Multikill` or `Kill`. They run in the order added.
    pub fn action(mut self, event: EventKind, action: Action) -> Self {
        self.actions.push((event, action));
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_duration("miss_timeout", self.miss)?;
        check_duration("megamiss_timeout", self.stall)?;
        let optional = [
            ("kill_timeout", self.kill),
            ("max_kill_timeout_jitter", self.kill_jitter),
            ("multikill_timeout", self.multikill),
        ];
        for (setting, duration) in optional.into_iter().filter(|(_, length)| !length.is_zero()) {
            check_duration(setting, duration)?;
        }
        if self.actions.len() > MAX_ACTIONS {
            return Err(Error::new(format_args!("there are more than {MAX_ACTIONS} actions")));
        }
        Self::check_percent(self.multikill_percent)?;
        self.actions.iter().try_for_each(|(event, action)| match event {
            EventKind::Miss | EventKind::Stall | EventKind::Multikill | EventKind::Kill => {
                action.check()
            }
            _ => Err(Error::new(format_args!(
                "actions run on miss, stall, multikill or kill, not on {event}; use on_event for that"
            ))),
        })
    }

    pub(crate) fn check_percent(percent: f64) -> Result<f64> {
        if (0.0..=100.0).contains(&percent) {
            return Ok(percent);
        }
        Err(Error::new(format_args!("the threshold is {percent}%, but must be from 0 to 100")))
    }

    /// Settings that load, but that cannot do what their author meant.
    pub(crate) fn warnings(&self) -> Vec<&'static str> {
        let (kills, multikills) = (!self.kill.is_zero(), !self.multikill.is_zero());
        let acts_on = |kind| self.actions.iter().any(|(event, _)| *event == kind);
        let checks = [
            (self.miss > self.stall, "miss_timeout is longer than megamiss_timeout"),
            (kills && self.kill < self.stall, "kill_timeout is shorter than megamiss_timeout"),
            (
                multikills && self.multikill < self.miss,
                "multikill_timeout is shorter than miss_timeout",
            ),
            (
                kills && self.multikill > self.kill + self.kill_jitter,
                "multikill_timeout is longer than kill_timeout, so it never passes",
            ),
            (
                !kills && !self.kill_jitter.is_zero(),
                "max_kill_timeout_jitter does nothing without kill_timeout",
            ),
            (
                !multikills && self.multikill_percent > 0.0,
                "multikill_threshold does nothing without multikill_timeout",
            ),
            (!kills && acts_on(EventKind::Kill), "KILL actions never run without kill_timeout"),
            (
                !multikills && acts_on(EventKind::Multikill),
                "MULTIKILL actions never run without multikill_timeout",
            ),
        ];
        checks.into_iter().filter_map(|(applies, warning)| applies.then_some(warning)).collect()
    }
}
