//! The backend for platforms whose threads cannot be looked into.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::frame::Stack;
use crate::{Cause, Diagnosis, Error, Frame, Sample};

pub(crate) fn current_thread() -> u32 {
    static STARTED: AtomicU32 = AtomicU32::new(0);
    thread_local!(static ID: u32 = STARTED.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1);
    ID.with(|id| *id)
}

pub(crate) fn abort_thread(_: u32) {}

pub(crate) fn own_threads() -> Vec<u32> {
    Vec::new()
}

pub(crate) fn thread_cpu_time(_: u32) -> Option<Duration> {
    None
}

pub(crate) fn sample(_: u32) -> Option<Sample> {
    None
}

#[derive(Default)]
pub(crate) struct Inspector {}

impl Inspector {
    pub(crate) fn thread(&mut self, _: u32, _: Option<Sample>, _: &dyn Fn() -> bool) -> Diagnosis {
        let (system, processor) = (std::env::consts::OS, std::env::consts::ARCH);
        let summary = format!("unknown: cannot see a thread's state on {system} {processor}");
        let stack = Stack::missing("stacks need Linux on x86-64");
        Diagnosis { stack, ..Diagnosis::new(Cause::Unknown, summary) }
    }

    pub(crate) fn stack(&mut self, _: u32) -> Option<Vec<Frame>> {
        None
    }

    pub(crate) fn processes(&mut self, _: &[u32], _: bool) -> Result<Diagnosis, Error> {
        Err(Error::Unsupported)
    }
}
