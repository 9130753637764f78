//! The threads of this process, and their scheduler counters.

use std::fmt;
use std::time::{Duration, Instant};

use crate::sys;

/// A thread of this process. On Linux it is the kernel's id, as `top -H` and `gdb` show it, and
/// may be given to another thread once this one has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ThreadId(pub(crate) u32);

impl ThreadId {
    /// The calling thread.
    pub fn current() -> Self {
        Self(sys::current_thread())
    }

    /// The id as a number, which is never 0.
    pub fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for ThreadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Sends `SIGABRT` to a thread of this process, so that the core dump opens on its stack.
///
/// It allocates nothing and takes no lock. It returns before the signal acts, and has no effect
/// if the thread is gone or masks the signal, or off Linux: follow it with a wait and
/// [`std::process::abort`].
pub fn abort_thread(id: ThreadId) {
    sys::abort_thread(id.0);
}

/// The live threads of this process. Empty where the platform does not list them.
pub fn own_threads() -> Vec<ThreadId> {
    sys::own_threads().into_iter().map(ThreadId).collect()
}

/// The CPU time that a thread of this process has used, from one system call and no allocation.
pub fn thread_cpu_time(id: ThreadId) -> Option<Duration> {
    sys::thread_cpu_time(id.0)
}

/// A thread's scheduler counters at one instant. Each counts from the thread's start.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    #[cfg_attr(not(all(target_os = "linux", target_arch = "x86_64")), expect(dead_code))]
    pub(crate) taken: Instant,
    pub(crate) cpu_time: Duration,
    pub(crate) run_queue_wait: Duration,
    pub(crate) voluntary_switches: u64,
    pub(crate) involuntary_switches: u64,
    #[cfg_attr(not(all(target_os = "linux", target_arch = "x86_64")), expect(dead_code))]
    pub(crate) runnable: bool,
}

impl Sample {
    /// Reads the counters of a thread of this process, if it is alive and the platform has them.
    pub fn take(id: ThreadId) -> Option<Self> {
        sys::sample(id.0)
    }

    /// Time spent on a CPU.
    pub fn cpu_time(&self) -> Duration {
        self.cpu_time
    }

    /// Time spent ready to run without a CPU. The kernel adds each wait only when it ends.
    pub fn run_queue_wait(&self) -> Duration {
        self.run_queue_wait
    }

    /// How often the thread has gone to sleep.
    pub fn voluntary_switches(&self) -> u64 {
        self.voluntary_switches
    }

    /// How often the thread has had the CPU taken from it.
    pub fn involuntary_switches(&self) -> u64 {
        self.involuntary_switches
    }
}
