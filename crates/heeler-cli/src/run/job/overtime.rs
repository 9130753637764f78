//! `--max-runtime`: a run that is over its time is diagnosed first, and then stopped.

use std::io;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use heeler::{Cause, Diagnosis};

use crate::run::evidence;

pub enum Overtime {
    Never,
    At(Instant),
    Diagnosing { until: Instant, result: Receiver<Diagnosis> },
}

impl Overtime {
    pub fn after(limit: Option<Duration>) -> Self {
        limit.map_or(Self::Never, |limit| Self::At(Instant::now() + limit))
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        match *self {
            Self::Never => None,
            Self::At(until) | Self::Diagnosing { until, .. } => Some(until),
        }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        matches!(*self, Self::At(at) if at <= now)
    }

    pub fn is_diagnosing(&self) -> bool {
        matches!(self, Self::Diagnosing { .. })
    }

    /// Looking at a job can wake it. That it then ends does not undo its being late.
    pub fn handle_job_exit(&mut self) {
        if !self.is_diagnosing() {
            *self = Self::Never;
        }
    }

    pub fn await_diagnosis(&mut self, started: io::Result<Receiver<Diagnosis>>, now: Instant) {
        *self = match started {
            Ok(result) => Self::Diagnosing { until: now + evidence::TIME_LIMIT, result },
            Err(_) => Self::Diagnosing { until: now, result: std::sync::mpsc::channel().1 },
        };
    }

    /// The diagnosis, once it is time to stop the job.
    pub fn poll_diagnosis(&self, now: Instant) -> Option<Diagnosis> {
        let Self::Diagnosing { until, result } = self else { return None };
        let none_in_time = || Diagnosis::new(Cause::Unknown, "unknown: no diagnosis came in time");
        result.try_recv().ok().or_else(|| (*until <= now).then(none_in_time))
    }
}
