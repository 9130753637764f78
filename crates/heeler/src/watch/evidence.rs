//! A diagnosis that the user supplies, for work done in another process.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use heeler_inspect::{Diagnosis, ThreadId};

use super::diagnose::unknown;
use super::worker::Worker;
use super::{Exam, Subject, lock};
use crate::{Event, EventKind, Result};

/// What a function given to [`diagnose_with`](crate::WatchBuilder::diagnose_with) found.
/// A `Diagnosis` converts into it.
#[derive(Clone, Debug)]
pub struct Evidence {
    /// Where and why the work is stuck.
    pub diagnosis: Diagnosis,
    /// The tail of its output, for [`Event::output`].
    pub output: Option<String>,
}

impl From<Diagnosis> for Evidence {
    fn from(diagnosis: Diagnosis) -> Self {
        Self { diagnosis, output: None }
    }
}

pub(super) type Gather = Box<dyn FnMut() -> Evidence + Send>;

/// Runs the user's function on a thread of its own, as it may hang.
pub(super) struct Witness {
    worker: Worker<Gather>,
    limit: Duration,
    thread: Option<ThreadId>,
    output: Mutex<Option<String>>,
}

impl Witness {
    pub fn spawn(gather: Gather, limit: Duration, thread: Option<ThreadId>) -> Result<Self> {
        let worker = Worker::spawn("diagnose", 2, gather)?;
        Ok(Self { worker, limit, thread, output: Mutex::default() })
    }
}

impl Subject for Witness {
    fn thread(&self) -> Option<ThreadId> {
        self.thread
    }

    fn diagnose(&self, exam: &mut Exam<'_>) -> Option<Diagnosis> {
        if exam.kind() == EventKind::Miss {
            return Some(unknown("it is looked at only once it has stalled"));
        }
        let found = self.worker.call(Instant::now() + self.limit, |gather| gather());
        let found =
            found.unwrap_or_else(|| unknown("the diagnosis panicked or took too long").into());
        *lock(&self.output) = found.output;
        Some(found.diagnosis)
    }

    fn annotate(&self, event: &mut Event) {
        event.output = lock(&self.output).take().map(Arc::from);
        // It would be where the beat was passed on, not where the work made it.
        event.last_beat = None;
    }

    fn patience(&self) -> Duration {
        self.limit
    }
}
