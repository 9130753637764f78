//! The thread on which each worker of a runtime was last seen.
//!
//! A sighting was true when it was made, and may not be now.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::{Duration, Instant};

use tokio::runtime::{Handle, Id, RuntimeFlavor, worker_index};

use crate::ThreadId;
use crate::event_loop::thread_cell::{ThreadCell, current_thread};
use crate::watch::lock;

/// Runtimes look alike from their stacks, so each needs to know the threads of the others.
static RUNTIMES: Mutex<Vec<Weak<Seats>>> = Mutex::new(Vec::new());

/// It holds no `Handle`, because the runtime's own hooks hold it.
pub(super) struct Seats {
    runtime: Id,
    threads: Box<[ThreadCell]>,
    /// A multi-thread runtime drives itself.
    drivers: AtomicUsize,
    drives: AtomicU64,
    last_roll_call: Mutex<Weak<RollCall>>,
}

impl Seats {
    pub fn of(handle: &Handle) -> Arc<Self> {
        let mut runtimes = lock(&RUNTIMES);
        runtimes.retain(|seats| seats.strong_count() > 0);
        let mut known = runtimes.iter().filter_map(Weak::upgrade);
        known.find(|seats| seats.runtime == handle.id()).unwrap_or_else(|| {
            let workers = 0..handle.metrics().num_workers();
            let has_own_threads = handle.runtime_flavor() != RuntimeFlavor::CurrentThread;
            let seats = Arc::new(Self {
                runtime: handle.id(),
                threads: workers.map(|_| ThreadCell::default()).collect(),
                drivers: AtomicUsize::new(has_own_threads.into()),
                drives: AtomicU64::new(0),
                last_roll_call: Mutex::default(),
            });
            runtimes.push(Arc::downgrade(&seats));
            seats
        })
    }

    pub fn len(&self) -> usize {
        self.threads.len()
    }

    pub fn thread(&self, index: usize) -> Option<ThreadId> {
        self.threads[index].get()
    }

    pub fn seats(&self, thread: ThreadId) -> bool {
        self.threads.iter().any(|seat| seat.holds(thread))
    }

    /// The threads last seen working for other runtimes.
    pub fn foreigners(&self) -> Vec<ThreadId> {
        let runtimes: Vec<_> = lock(&RUNTIMES).iter().filter_map(Weak::upgrade).collect();
        let others = runtimes.iter().filter(|seats| seats.runtime != self.runtime);
        let threads = others.flat_map(|seats| seats.threads.iter().filter_map(ThreadCell::get));
        threads.filter(|&thread| !self.seats(thread)).collect()
    }

    /// Seats the calling thread, which is running a task of this runtime.
    pub fn sign_in(&self) {
        if let Some(index) = worker_index().filter(|&index| index < self.len()) {
            self.take(index);
        }
    }

    #[inline]
    pub fn take(&self, index: usize) {
        if !self.threads[index].holds(current_thread()) {
            self.move_to(index);
        }
    }

    #[cold]
    fn move_to(&self, index: usize) {
        let current = current_thread();
        self.threads.iter().filter(|seat| seat.holds(current)).for_each(|seat| seat.evict(current));
        self.threads[index].claim();
    }

    /// Asks `wanted` workers to sign in, waits at most `hold`, and says whether they did.
    ///
    /// A task cannot be sent to a chosen worker, and the first to wake would run them all. So
    /// each keeps its worker until the rest have answered or the time is up. Nothing is spawned
    /// while tasks of the last call are still queued.
    pub fn call_roll(self: &Arc<Self>, handle: &Handle, wanted: usize, hold: Duration) -> bool {
        let call = Arc::new(RollCall {
            missing: Mutex::new(wanted),
            complete: Condvar::new(),
            deadline: Instant::now() + hold,
        });
        {
            let mut last = lock(&self.last_roll_call);
            if last.strong_count() > 0 {
                return false;
            }
            *last = Arc::downgrade(&call);
        }
        for _ in 0..wanted {
            let (seats, call) = (self.clone(), call.clone());
            handle.spawn(async move {
                seats.sign_in();
                // Once the time is up nobody is kept, so one worker could answer twice.
                if Instant::now() < call.deadline {
                    *lock(&call.missing) -= 1;
                    call.complete.notify_all();
                    call.wait();
                }
            });
        }
        call.wait()
    }

    /// Whether a silent worker is certain to be in a poll, and not just left without a thread.
    #[inline]
    pub fn is_driven(&self) -> bool {
        self.drivers.load(SeqCst) > 0
    }

    /// How many watched `block_on` calls have begun. Tokio's own counters do not move for one.
    pub fn drives(&self) -> u64 {
        self.drives.load(Relaxed)
    }
}

struct RollCall {
    missing: Mutex<usize>,
    complete: Condvar,
    deadline: Instant,
}

impl RollCall {
    fn wait(&self) -> bool {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let waited = self.complete.wait_timeout_while(lock(&self.missing), left, |left| *left > 0);
        waited.is_ok_and(|(missing, _)| *missing == 0)
    }
}

/// Proof that a current-thread runtime is inside `block_on`.
pub(in crate::event_loop) struct Driving(Arc<Seats>);

impl Driving {
    /// `None` unless the caller is the future that drives such a runtime.
    pub fn begin() -> Option<Self> {
        let handle = Handle::try_current().ok()?;
        let is_root = worker_index().is_some() && tokio::task::try_id().is_none();
        (is_root && handle.runtime_flavor() == RuntimeFlavor::CurrentThread).then(|| {
            let seats = Seats::of(&handle);
            seats.take(0);
            seats.drives.fetch_add(1, Relaxed);
            seats.drivers.fetch_add(1, SeqCst);
            Self(seats)
        })
    }
}

impl Drop for Driving {
    fn drop(&mut self) {
        self.0.drivers.fetch_sub(1, SeqCst);
    }
}
