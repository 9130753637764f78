use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

use heeler_inspect::ThreadId;

use super::supervisor::Signal;
use crate::Progress;
use crate::text::{panic_message, truncate};
use crate::watch::lock;

const MAX_ERROR_BYTES: usize = 1024;

/// One round's link to its poller.
#[derive(Clone, Debug)]
pub struct Round {
    pub(super) watches: Vec<Progress>,
    pub(super) stop: Arc<AtomicBool>,
    #[cfg(feature = "lock")]
    pub(super) hold: Option<crate::lock::Hold>,
}

impl Round {
    /// Proves progress part-way through a long round.
    #[track_caller]
    pub fn beat(&self) {
        for watch in &self.watches {
            watch.beat_at(Location::caller());
        }
    }

    /// Whether the round should end now: the poller is stopping, has replaced this thread, or has
    /// lost its lock. Ask before each write.
    pub fn should_stop(&self) -> bool {
        #[cfg(feature = "lock")]
        if self.hold.as_ref().is_some_and(|hold| hold.check().is_err()) {
            return true;
        }
        self.stop.load(Relaxed)
    }

    /// The fencing token to give the store, if the poller has a lock.
    #[cfg(feature = "lock")]
    pub fn token(&self) -> Option<u64> {
        self.hold.as_ref()?.token()
    }

    /// The hold on the poller's lock, if it has one.
    #[cfg(feature = "lock")]
    pub fn hold(&self) -> Option<&crate::lock::Hold> {
        self.hold.as_ref()
    }
}

pub(super) enum Outcome {
    Success,
    Error(String),
    Panic(String),
    /// It was dropped: cancelled by the poller, or its thread or runtime has gone.
    Dropped,
}

impl Outcome {
    pub fn of<E: std::fmt::Display>(result: std::thread::Result<Result<(), E>>) -> Self {
        let short = |text: &str| truncate(text, MAX_ERROR_BYTES).to_owned();
        match result {
            Ok(Ok(())) => Self::Success,
            Ok(Err(error)) => Self::Error(short(&format!("{error:#}"))),
            Err(panic) => Self::Panic(short(panic_message(&*panic))),
        }
    }
}

/// The thread on which a round's code is running at this moment.
#[derive(Clone, Default)]
pub(super) struct Whereabouts(Arc<Mutex<Option<ThreadId>>>);

impl Whereabouts {
    /// Runs `work`, catching a panic, and is the calling thread meanwhile.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> std::thread::Result<T> {
        *lock(&self.0) = Some(ThreadId::current());
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        *lock(&self.0) = None;
        result
    }

    /// Never waits, as the scanner asks. A round that is entering or leaving is not stuck.
    pub fn thread(&self) -> Option<ThreadId> {
        *self.0.try_lock().ok()?
    }
}

/// A round to run. The supervisor hears of its end when this is dropped, however that comes about.
pub(super) struct Job {
    pub round: Round,
    pub whereabouts: Whereabouts,
    pub outcome: Outcome,
    pub number: u64,
    pub signals: Sender<Signal>,
}

impl Drop for Job {
    fn drop(&mut self) {
        let outcome = std::mem::replace(&mut self.outcome, Outcome::Dropped);
        let _ = self.signals.send(Signal::Done(self.number, outcome));
    }
}

/// Runs rounds, on a thread or as tasks.
pub(super) trait Runner: Send {
    fn start(&mut self, job: Job);

    /// Cancels the round under way or leaves it behind, so that the next does not wait for it.
    fn abandon(&mut self);
}
