//! Polling loops that heal themselves.
//!
//! ```no_run
//! use std::time::Duration;
//! use heeler::{Watchdog, poller::Poller};
//! # fn fetch_and_store() -> std::io::Result<()> { Ok(()) }
//!
//! let dog = Watchdog::start()?;
//! let poller = Poller::new("orders", Duration::from_secs(20)).spawn(&dog, |_| fetch_and_store())?;
//! poller.join()?;
//! # Ok::<(), heeler::Error>(())
//! ```
//!
//! One supervising thread holds all the logic and runs none of your code. It hands each round to
//! a thread or to a Tokio task, so it stays in charge whatever the round does.

mod cadence;
#[cfg(feature = "lock")]
mod leader;
mod round;
mod status;
mod supervisor;
#[cfg(feature = "tokio")]
mod task;
mod thread;

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use crate::restart::Budget;
use crate::text::{Brief, check_duration};
use crate::{Error, Result};
pub use round::Round;
#[cfg(feature = "tokio")]
pub use task::PollerTask;
pub use thread::PollerThread;

/// What a poller does about a round that hangs. A loop that only fails is always just reported,
/// since ending it would not mend someone else's outage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnStall {
    /// Report it, and wait for the round.
    #[default]
    Report,
    /// Cancel an async round, or leave a stuck thread behind, and start afresh.
    Restart,
    /// End the process, as a kill does.
    Abort,
}

/// The settings of a polling loop.
#[derive(Clone, Debug)]
#[must_use]
pub struct Poller {
    name: Arc<str>,
    period: Duration,
    grace: Duration,
    breaker: Option<(u32, Duration)>,
    on_stall: OnStall,
    budget: Budget,
    abort_on_give_up: bool,
    stop_timeout: Duration,
    #[cfg(feature = "lock")]
    lock: Option<crate::lock::Lock>,
    /// Stands for the place of the beat that follows each good round.
    place: &'static Location<'static>,
}

impl Poller {
    /// A loop that starts a round every `period`, the first at once.
    #[track_caller]
    pub fn new(name: impl AsRef<str>, period: Duration) -> Self {
        Self {
            name: name.as_ref().into(),
            period,
            grace: period.saturating_mul(3),
            breaker: None,
            on_stall: OnStall::default(),
            budget: Budget::new(5, Duration::from_secs(3600)),
            abort_on_give_up: false,
            stop_timeout: Duration::from_secs(5),
            #[cfg(feature = "lock")]
            lock: None,
            place: Location::caller(),
        }
    }

    /// The longest that the loop may go without progress. Three periods by default.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// After `failures` in a row, runs only one probing round each `open_for` until one succeeds.
    /// Off by default.
    pub fn breaker(mut self, failures: u32, open_for: Duration) -> Self {
        self.breaker = Some((failures, open_for));
        self
    }

    /// What to do about a round that hangs. By default it is only reported.
    pub fn on_stall(mut self, action: OnStall) -> Self {
        self.on_stall = action;
        self
    }

    /// The restarts allowed under [`OnStall::Restart`]; 5 an hour by default. At the next the
    /// poller gives up: it raises an alert, lets go of its lock and fails liveness probes.
    pub fn restart_budget(mut self, budget: Budget) -> Self {
        self.budget = budget;
        self
    }

    /// Ends the process when the poller gives up.
    pub fn abort_on_give_up(mut self) -> Self {
        self.abort_on_give_up = true;
        self
    }

    /// How long a stop waits for the round under way before it cancels the round or leaves it
    /// behind. 5 s by default.
    pub fn stop_timeout(mut self, limit: Duration) -> Self {
        self.stop_timeout = limit;
        self
    }

    /// Runs rounds only while holding `lock`, which is fenced and bound to the loop's progress.
    /// Other instances stand by as healthy, without limit.
    #[cfg(feature = "lock")]
    pub fn lock(mut self, lock: crate::lock::Lock) -> Self {
        self.lock = Some(lock);
        self
    }

    fn check(&self) -> Result<()> {
        check_duration("the period", self.period)?;
        check_duration("the stop timeout", self.stop_timeout)?;
        self.budget.check()?;
        if check_duration("the grace period", self.grace)? <= self.period {
            let (grace, period) = (Brief(self.grace), Brief(self.period));
            return Err(Error::new(format_args!(
                "the grace period ({grace}) must be longer than the period ({period})"
            )));
        }
        #[cfg(feature = "lock")]
        self.lock.iter().try_for_each(crate::lock::Lock::validate)?;
        match self.breaker {
            Some((0, _)) => Err(Error::new("the breaker must allow at least 1 failure")),
            Some((_, open_for)) => check_duration("the breaker's open time", open_for).map(drop),
            None => Ok(()),
        }
    }
}
