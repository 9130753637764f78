//! State whose changes both threads and tasks can wait for.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::watch::lock as locked;

#[derive(Default)]
pub(super) struct Observed<T> {
    value: Mutex<T>,
    /// Threads on `threads`, counted under the mutex. Waking none would still cost a system call.
    sleepers: AtomicU32,
    threads: Condvar,
    tasks: Notify,
}

impl<T> Observed<T> {
    pub fn new(value: T) -> Self {
        let (sleepers, threads, tasks) = Default::default();
        Self { value: Mutex::new(value), sleepers, threads, tasks }
    }

    /// Call [`Self::announce`] after a change that someone may be waiting for.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        locked(&self.value)
    }

    pub fn announce(&self) {
        if self.sleepers.load(Relaxed) > 0 {
            self.threads.notify_all();
        }
        self.tasks.notify_waiters();
    }

    /// Waits, on any executor, until `probe` gives a value.
    pub async fn until<R>(&self, mut probe: impl FnMut(&T) -> Option<R>) -> R {
        loop {
            let changed = self.tasks.notified();
            if let Some(found) = probe(&self.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// Blocks until `probe` gives a value or `timeout` has passed.
    pub fn block_until<R>(
        &self,
        timeout: Duration,
        mut probe: impl FnMut(&T) -> Option<R>,
    ) -> Option<R> {
        let started = Instant::now();
        let mut value = self.lock();
        loop {
            if let Some(found) = probe(&value) {
                return Some(found);
            }
            let left = timeout.checked_sub(started.elapsed())?;
            self.sleepers.fetch_add(1, Relaxed);
            value = self.threads.wait_timeout(value, left).unwrap_or_else(|it| it.into_inner()).0;
            self.sleepers.fetch_sub(1, Relaxed);
        }
    }
}
