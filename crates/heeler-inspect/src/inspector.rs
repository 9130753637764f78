//! The entry point.

use std::fmt;

use crate::{Diagnosis, Error, Frame, Sample, ThreadId, sys};

/// Looks at threads and processes, and keeps a bounded cache of their symbols between looks.
///
/// Looking at a thread of this process spawns no thread, calls nothing in the dynamic loader and
/// writes to no stream, so it works whichever of those locks the thread holds. It does allocate.
#[derive(Default)]
pub struct Inspector(sys::Inspector);

impl Inspector {
    /// An inspector with an empty cache. Nothing is read or installed until it is used.
    pub fn new() -> Self {
        Self::default()
    }

    /// Diagnoses a thread of this process, in bounded time.
    ///
    /// `since` is a sample taken earlier in the same silence; without one, the call first watches
    /// the thread for a few milliseconds. `still_stuck` is asked once the stack has been copied.
    /// If it says no, the stack may show healthy work and is left out.
    pub fn thread(
        &mut self,
        id: ThreadId,
        since: Option<Sample>,
        still_stuck: &dyn Fn() -> bool,
    ) -> Diagnosis {
        self.0.thread(id.0, since, still_stuck)
    }

    /// The whole stack of a thread of this process, which may be the calling one: innermost call
    /// first, start-up frames included.
    #[inline(never)] // Its frame marks where the calling thread's own frames end.
    pub fn stack(&mut self, id: ThreadId) -> Option<Vec<Frame>> {
        self.0.stack(id.0)
    }

    /// Diagnoses a process, or a tree of them listed root first.
    ///
    /// The summary and frames are those of the thread that best explains a stall, and the rest
    /// are in [`Diagnosis::threads`]. Sleeping threads are read without being disturbed. A
    /// running thread has a stack only with `attach`, which stops it for an instant with `ptrace`
    /// and can make a system call that it is just entering fail with `EINTR`.
    ///
    /// # Errors
    /// When none of the processes can be inspected, the reason for the first.
    pub fn processes(&mut self, pids: &[u32], attach: bool) -> Result<Diagnosis, Error> {
        self.0.processes(pids, attach)
    }
}

impl fmt::Debug for Inspector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inspector").finish_non_exhaustive()
    }
}
