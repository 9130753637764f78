//! What a poller shows to the scanner and to snapshots.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, OnceLock};

use heeler_inspect::{Cause, Diagnosis, ThreadId};

use super::round::Whereabouts;
use super::supervisor::Signal;
use crate::stats::{PollerStats, Snapshot, Source};
use crate::watch::{Exam, Subject, lock};
use crate::{Error, Event, EventKind};

pub(super) struct Status {
    pub stats: Mutex<PollerStats>,
    /// The failures since the last success, and the last of them.
    failures: Mutex<(u64, String)>,
    failing: AtomicBool,
    /// Why the poller gave up.
    pub fault: OnceLock<Error>,
}

impl Status {
    pub fn new(name: Arc<str>) -> Self {
        let stats = Mutex::new(PollerStats { name, ..PollerStats::default() });
        Self {
            stats,
            failures: Mutex::default(),
            failing: AtomicBool::new(false),
            fault: OnceLock::new(),
        }
    }

    pub fn fail(&self, error: String) {
        let mut failures = lock(&self.failures);
        *failures = (failures.0 + 1, error);
        self.failing.store(true, Relaxed);
    }

    /// Makes `reason` the failure, unless a round's own error stands.
    pub fn fail_unless_failing(&self, reason: &str) {
        if !self.is_failing() {
            self.fail(reason.to_owned());
        }
    }

    pub fn clear_failures(&self) {
        self.failing.store(false, Relaxed);
        lock(&self.failures).0 = 0;
    }

    pub fn is_failing(&self) -> bool {
        self.failing.load(Relaxed)
    }
}

impl Source for Status {
    fn report(&self, snapshot: &mut Snapshot) {
        snapshot.pollers.push(lock(&self.stats).clone());
    }
}

/// What one of a poller's watches looks at.
pub(super) struct Lookout {
    pub whereabouts: Whereabouts,
    pub signals: Sender<Signal>,
    /// Absent from the watch on a single retry, for which silence can only mean a hang.
    pub status: Option<Arc<Status>>,
}

impl Subject for Lookout {
    fn thread(&self) -> Option<ThreadId> {
        self.whereabouts.thread()
    }

    fn is_failing(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.is_failing())
    }

    fn diagnose(&self, _: &mut Exam<'_>) -> Option<Diagnosis> {
        let (count, error) = lock(&self.status.as_ref()?.failures).clone();
        let summary = format!("failing: {count} in a row; the last error was: {error}");
        (count > 0).then(|| Diagnosis::new(Cause::Failing, summary))
    }

    /// Giving up is told as the watch's death, so that a successor's progress resolves it.
    fn annotate(&self, event: &mut Event) {
        let fault = self.status.as_ref().and_then(|status| status.fault.get());
        if let (EventKind::Died, Some(fault)) = (event.kind, fault) {
            (event.kind, event.detail) = (EventKind::GaveUp, Some(fault.to_string().into()));
        }
    }

    fn handle_stall(&self) {
        let _ = self.signals.send(Signal::Stalled);
    }
}
