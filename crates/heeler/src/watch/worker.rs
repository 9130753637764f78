//! A thread that runs jobs for others, so that a job that hangs or panics harms only its own queue.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

/// Starts a named thread that will not need the dynamic loader again.
///
/// Creating a thread, and the first use of a thread-local with a destructor, both take the
/// loader's lock, which a stuck thread may hold. So every thread starts with the watchdog, and
/// touches the thread-local that channels use before this returns.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let (ready, is_ready) = mpsc::sync_channel::<()>(0);
    let started = thread::Builder::new().name(format!("heeler-{name}")).spawn(move || {
        let (_sender, receiver) = mpsc::sync_channel::<()>(0);
        let _ = receiver.recv_timeout(Duration::ZERO);
        drop(ready);
        body();
    });
    started
        .map_err(|error| Error::new(error).context(format!("cannot start the {name} thread")))?;
    let _ = is_ready.recv();
    Ok(())
}

/// The thread owns a state `S`, which each job borrows. It ends when this is dropped.
pub(super) struct Worker<S> {
    jobs: Sender<Job<S>>,
    pending: Arc<AtomicUsize>,
    capacity: usize,
}

impl<S: Send + 'static> Worker<S> {
    pub fn spawn(name: &str, capacity: usize, mut state: S) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job<S>>();
        let pending = Arc::new(AtomicUsize::new(0));
        let remaining = pending.clone();
        spawn(name, move || {
            for job in queue {
                // The panic hook has reported it.
                let _ = catch_unwind(AssertUnwindSafe(|| job(&mut state)));
                remaining.fetch_sub(1, Relaxed);
            }
        })?;
        Ok(Self { jobs, pending, capacity })
    }

    /// Jobs queued or running.
    pub fn pending(&self) -> usize {
        self.pending.load(Relaxed)
    }

    /// Queues a job, unless the queue is full.
    pub fn submit(&self, job: impl FnOnce(&mut S) + Send + 'static) -> bool {
        if self.pending() >= self.capacity {
            return false;
        }
        self.pending.fetch_add(1, Relaxed);
        self.jobs.send(Box::new(job)).is_ok()
    }

    /// Runs a job and waits for its result. A job that is late still runs.
    pub fn call<T: Send + 'static>(
        &self,
        deadline: Instant,
        job: impl FnOnce(&mut S) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, result) = mpsc::sync_channel(1);
        self.submit(move |state| drop(reply.send(job(state))));
        result.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
    }

    /// Waits for the jobs queued so far.
    pub fn drain(&self, deadline: Instant) {
        self.call(deadline, |_| ());
    }
}
