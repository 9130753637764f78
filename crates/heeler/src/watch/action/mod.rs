//! What a policy does about a silence, beyond reporting it.

mod backtrace;
mod profile;
mod runner;

use std::path::PathBuf;
use std::time::Duration;

use crate::text::check_duration;
use crate::{Error, Result};
pub(super) use runner::{ActionFn, Actions, Case};

/// How long an abort waits for the stuck thread to take the signal.
pub(crate) const ABORT_WAIT: Duration = Duration::from_millis(500);
pub(crate) const BACKTRACE_COOLDOWN: Duration = Duration::from_secs(10);
pub(crate) const PROFILE_LENGTH: Duration = Duration::from_secs(5);
pub(crate) const MAX_PROFILES: u32 = 10;

/// A step that a [`Policy`](crate::Policy) takes on an event.
///
/// Each action has its own thread. The next one starts when it is done, or after a second.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Action {
    pub(crate) kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Backtrace { cooldown: Duration },
    Profile { directory: PathBuf, duration: Duration, max_files: u32 },
    Abort { wait: Duration },
    Custom { name: String },
}

impl Action {
    /// Writes each stuck thread's stack to stderr, at most once in 10 s for a watch, however the
    /// usual reports are set and however much they have backed off.
    pub fn backtrace() -> Self {
        Self::backtrace_every(BACKTRACE_COOLDOWN)
    }

    /// [`backtrace`](Self::backtrace) with another cooldown. Zero means none.
    pub fn backtrace_every(cooldown: Duration) -> Self {
        Self { kind: Kind::Backtrace { cooldown } }
    }

    /// Samples the stuck threads at 100 Hz, until they move on or for 5 s, into a file of folded
    /// stacks that flame graph tools open. It stops once `directory` holds 10 such files.
    pub fn profile(directory: impl Into<PathBuf>) -> Self {
        Self::profile_with(directory, PROFILE_LENGTH, MAX_PROFILES)
    }

    /// [`profile`](Self::profile) with another length and cap.
    pub fn profile_with(directory: impl Into<PathBuf>, duration: Duration, max_files: u32) -> Self {
        Self { kind: Kind::Profile { directory: directory.into(), duration, max_files } }
    }

    /// Makes the event fatal, as a kill is. Actions after it never run.
    pub fn abort() -> Self {
        Self::abort_after(ABORT_WAIT)
    }

    /// [`abort`](Self::abort), giving the stuck thread `wait` to take the signal, instead of
    /// 500 ms, before another thread aborts in its place.
    pub fn abort_after(wait: Duration) -> Self {
        Self { kind: Kind::Abort { wait } }
    }

    /// Runs the function given to [`Builder::action`](crate::Builder::action) under this name.
    pub fn custom(name: impl Into<String>) -> Self {
        Self { kind: Kind::Custom { name: name.into() } }
    }

    pub(crate) fn check(&self) -> Result<()> {
        match &self.kind {
            Kind::Profile { directory, .. } if directory.as_os_str().is_empty() => {
                Err(Error::new("profile_path is empty; name the directory to write profiles to"))
            }
            Kind::Profile { max_files: 0, .. } => {
                Err(Error::new("max_profiles must be at least 1"))
            }
            Kind::Profile { duration, .. } => {
                check_duration("profile_duration", *duration).map(drop)
            }
            _ => Ok(()),
        }
    }
}
