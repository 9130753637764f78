use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use heeler_inspect::ThreadId;

use super::clock::nanos;
use super::evidence::{Evidence, Gather, Witness};
use super::slot::{Grace, NO_ALLOWANCE, Slot, Subject, Target};
use super::{DEFAULT_GROUP, TaskWatch, Watch, Watchdog};
use crate::text::{check_duration, truncate};
use crate::{Error, Result};

pub(crate) const MAX_NAME_BYTES: usize = 1024;

/// The options of one watch, from [`Watchdog::watch_builder`]. It needs a grace period or a group.
///
/// ```
/// # use std::time::Duration;
/// # let dog = heeler::Watchdog::start()?;
/// let watch = dog
///     .watch_builder("orders")
///     .grace(Duration::from_secs(20))
///     .periods(3)
///     .start_grace(Duration::from_secs(300))
///     .thread()?;
/// # watch.finish();
/// # Ok::<(), heeler::Error>(())
/// ```
#[must_use]
pub struct WatchBuilder<'a> {
    dog: &'a Watchdog,
    name: Arc<str>,
    group: Option<&'a str>,
    grace: Option<Duration>,
    periods: Option<u32>,
    start_grace: Option<Duration>,
    diagnose: Option<(Duration, Gather)>,
}

impl<'a> WatchBuilder<'a> {
    pub(super) fn new(dog: &'a Watchdog, name: &str) -> Self {
        let name = name.into();
        Self {
            dog,
            name,
            group: None,
            grace: None,
            periods: None,
            start_grace: None,
            diagnose: None,
        }
    }

    /// The longest that the watch may go without a beat.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = Some(grace);
        self
    }

    /// Stalls only after this many grace periods in a row. The first one is then a miss.
    pub fn periods(mut self, periods: u32) -> Self {
        self.periods = Some(periods);
        self
    }

    /// Puts the watch under a group's policy: `main_thread`, `workers`, or one from the config.
    pub fn group(mut self, group: &'a str) -> Self {
        self.group = Some(group);
        self
    }

    /// The time allowed for the first beat. Until then the process is not ready.
    pub fn start_grace(mut self, grace: Duration) -> Self {
        self.start_grace = Some(grace);
        self
    }

    /// Explains this watch's stalls with your own function, for work done in another process.
    ///
    /// It is not called for a miss. It gets its own thread. Reports wait for it for at most `limit`.
    pub fn diagnose_with<E: Into<Evidence>>(
        mut self,
        limit: Duration,
        mut diagnose: impl FnMut() -> E + Send + 'static,
    ) -> Self {
        self.diagnose = Some((limit, Box::new(move || diagnose().into())));
        self
    }

    /// Starts watching the calling thread.
    pub fn thread(self) -> Result<Watch> {
        self.start(Target::Plain(Some(ThreadId::current())))
    }

    /// Starts watching an async task, or any work that is not tied to one thread.
    pub fn task(self) -> Result<TaskWatch> {
        self.start(Target::Plain(None))
    }

    pub(crate) fn subject(self, subject: Arc<dyn Subject>) -> Result<TaskWatch> {
        self.start(Target::Custom(subject))
    }

    fn start<K>(self, target: Target) -> Result<Watch<K>> {
        let name = self.name.clone();
        let slot = self.into_slot(target);
        let attempt = || format!("cannot watch {:?}", truncate(&name, 80));
        Ok(Watch::register(slot.map_err(|error| error.context(attempt()))?))
    }

    fn into_slot(self, target: Target) -> Result<Slot> {
        if self.name.is_empty() || self.name.len() > MAX_NAME_BYTES {
            return Err(Error::new(format_args!("a name must have 1 to {MAX_NAME_BYTES} bytes")));
        }
        let group = self.dog.group(self.group.unwrap_or(DEFAULT_GROUP))?;
        let (miss, stall) = match (self.grace, self.periods, &*group.name == DEFAULT_GROUP) {
            (None, None, false) => (group.policy.miss, group.policy.stall),
            (_, _, false) => {
                return Err(Error::new(
                    "its group sets its limits, so it takes no grace or periods",
                ));
            }
            (None, _, true) => return Err(Error::new("it needs a grace period or a group")),
            (_, Some(0), true) => return Err(Error::new("periods is 0, but must be at least 1")),
            (Some(grace), periods, true) => {
                let all = check_duration("the grace period", grace)? * periods.unwrap_or(1);
                (grace, check_duration("the grace period times periods", all)?)
            }
        };
        let start = match self.start_grace {
            Some(grace) => nanos(check_duration("the start-up grace", grace)?),
            None => NO_ALLOWANCE,
        };
        let target = match (self.diagnose, target) {
            (Some((limit, gather)), Target::Plain(thread)) => {
                check_duration("the limit on the diagnosis", limit)?;
                Target::Custom(Arc::new(Witness::spawn(gather, limit, thread)?))
            }
            (_, target) => target,
        };
        let grace = Grace { miss: nanos(miss), stall: nanos(stall), start };
        Ok(Slot::new(self.name, group.clone(), grace, target))
    }
}

impl fmt::Debug for WatchBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WatchBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
