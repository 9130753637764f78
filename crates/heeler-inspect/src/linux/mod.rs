//! The backend for Linux on x86-64.
//!
//! An inspection has four steps, and only the second can touch the thread:
//!
//! 1. [`verdict`] turns two readings of the scheduler's counters into a cause.
//! 2. [`capture`] copies the thread's registers and stack.
//! 3. [`stack`] unwinds the copy and names its frames.
//! 4. [`wait`] says what a sleeping thread's system call is waiting for.
//!
//! [`survey`] does the same for many threads at once.
//!
//! A thread of this process may be stuck holding the dynamic loader's lock. So nothing on the way
//! to its diagnosis may spawn a thread, call a `dl*` function or use a thread-local that has a
//! destructor: each of those takes that lock.

mod capture;
mod descriptor;
mod maps;
mod procfs;
mod stack;
mod survey;
mod syscalls;
#[allow(unsafe_code)]
mod system;
mod verdict;
mod wait;

#[cfg(test)]
mod garbage;

use std::time::{Duration, Instant};
use std::{hint, io, ptr};

use self::capture::{Capture, Method, Snapshot};
use self::descriptor::Descriptors;
use self::procfs::{State, Task};
use self::stack::{AddressSpace, Modules};
pub(crate) use self::system::{abort_thread, current_thread, thread_cpu_time};
use self::verdict::{Usage, Verdict};
use self::wait::Wait;
use crate::frame::Stack;
use crate::{Cause, Diagnosis, Error, Frame, Sample};

/// How long a running thread of this process has to hand over its stack.
const CAPTURE_LIMIT: Duration = Duration::from_millis(150);

pub(crate) fn own_threads() -> Vec<u32> {
    procfs::threads(std::process::id()).unwrap_or_default()
}

pub(crate) fn sample(tid: u32) -> Option<Sample> {
    Task::own(tid).read().ok()?.sample
}

#[derive(Default)]
pub(crate) struct Inspector {
    modules: Modules,
}

impl Inspector {
    pub(crate) fn thread(
        &mut self,
        tid: u32,
        since: Option<Sample>,
        still_stuck: &dyn Fn() -> bool,
    ) -> Diagnosis {
        if tid == current_thread() {
            return unknown("a thread cannot diagnose itself");
        }
        self.modules.trim();
        let task = procfs::check_namespace().map(|()| Task::own(tid));
        task.and_then(|task| self.diagnose(task, since, still_stuck)).unwrap_or_else(|error| {
            if procfs::is_gone(&error) {
                unknown("the thread has ended")
            } else {
                unknown(&format!("cannot read /proc/self/task/{tid}: {error}"))
            }
        })
    }

    fn diagnose(
        &mut self,
        task: Task,
        since: Option<Sample>,
        still_stuck: &dyn Fn() -> bool,
    ) -> io::Result<Diagnosis> {
        let verdict = judge(task, since)?;
        let mut space = AddressSpace::read(task)?;
        let capture = capture_own(task, &space, verdict.cause);
        let verdict = verdict.given(capture.seen);
        if !still_stuck() {
            return Ok(unknown("the thread resumed before it could be inspected"));
        }

        let stack = match &capture.snapshot {
            Ok(snapshot) => stack::without_start_up(self.modules.stack(&mut space, snapshot)),
            Err(reason) => Stack::missing(reason),
        };
        let wait = Wait::of(task, capture.seen, &stack.frames);
        let summary = verdict.summary(|| wait.describe(task, &mut Descriptors::default()));
        let mut diagnosis = Diagnosis { stack, ..Diagnosis::new(verdict.cause, summary) };
        if verdict.cause == Cause::Blocked && wait.depends_on_another_thread() {
            diagnosis = survey::add_siblings(diagnosis, &mut self.modules, task, wait.holder());
        }
        Ok(diagnosis)
    }

    #[inline(always)] // So that `boundary` lies in the frame of the public method.
    pub(crate) fn stack(&mut self, tid: u32) -> Option<Vec<Frame>> {
        let boundary = 0_u8;
        self.stack_above(tid, ptr::from_ref(hint::black_box(&boundary)).addr() as u64)
    }

    fn stack_above(&mut self, tid: u32, boundary: u64) -> Option<Vec<Frame>> {
        self.modules.trim();
        let task = Task::own(tid);
        let mut space = AddressSpace::read(task).ok()?;
        let snapshot = if tid == current_thread() {
            Snapshot::of_caller(task, &space, boundary)
        } else {
            capture_own(task, &space, Cause::Unknown).snapshot
        };
        let frames = self.modules.stack(&mut space, &snapshot.ok()?).frames;
        (!frames.is_empty()).then_some(frames)
    }

    pub(crate) fn processes(&mut self, pids: &[u32], attach: bool) -> Result<Diagnosis, Error> {
        self.modules.trim();
        match survey::processes(&mut self.modules, pids, attach) {
            // Every thread that was listed may have ended meanwhile, and left new ones behind.
            Err(Error::Gone(_)) => survey::processes(&mut self.modules, pids, attach),
            outcome => outcome,
        }
    }
}

fn capture_own(task: Task, space: &AddressSpace, cause: Cause) -> Capture {
    capture::take(task, space, Method::Timer, cause, Instant::now() + CAPTURE_LIMIT)
}

/// Finds the cause from `since` if that is conclusive, and otherwise by watching the thread.
fn judge(task: Task, since: Option<Sample>) -> io::Result<Verdict> {
    let first = task.read()?;
    let usage = Usage::between(since, first.sample);
    let verdict = Verdict::new(first.state, usage);
    // A thread that slept through the silence and is awake now may have just started to spin.
    let woke = first.state == State::Runnable && verdict.cause == Cause::Blocked;
    let too_brief = first.state == State::Runnable && !usage.is_some_and(Usage::is_long_enough);
    if usage.is_some() && !woke && !too_brief {
        return Ok(verdict);
    }
    let mut latest = verdict;
    for pause in verdict::PAUSES {
        std::thread::sleep(pause);
        let reading = task.read()?;
        latest = Verdict::new(reading.state, Usage::between(first.sample, reading.sample));
        if latest.is_clear() {
            break;
        }
    }
    // Where both agree, the longer look has the better figures.
    Ok(if woke && latest.cause == Cause::Blocked { verdict } else { latest })
}

fn unknown(reason: &str) -> Diagnosis {
    let summary = format!("unknown: {reason}");
    Diagnosis { stack: Stack::missing(reason), ..Diagnosis::new(Cause::Unknown, summary) }
}
