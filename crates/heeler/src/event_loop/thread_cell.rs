//! The thread that some work was last seen on.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::ThreadId;
use crate::watch::lock;

/// Work seldom moves, so only a move takes the lock.
#[derive(Default)]
pub(super) struct ThreadCell {
    /// A copy of `thread`, written only under its lock.
    number: AtomicU32,
    thread: Mutex<Option<ThreadId>>,
}

impl ThreadCell {
    /// Records the calling thread.
    #[inline]
    pub fn claim(&self) {
        let current = current_thread();
        if !self.holds(current) {
            let mut thread = lock(&self.thread);
            self.number.store(current.get(), Relaxed);
            *thread = Some(current);
        }
    }

    #[inline]
    pub fn holds(&self, thread: ThreadId) -> bool {
        self.number.load(Relaxed) == thread.get()
    }

    /// Forgets `thread`, if that is the one recorded.
    pub fn evict(&self, thread: ThreadId) {
        let mut recorded = lock(&self.thread);
        if recorded.take_if(|known| *known == thread).is_some() {
            self.number.store(0, Relaxed);
        }
    }

    /// Never waits, for the scanner's sake. While the work moves, its thread is unknown.
    pub fn get(&self) -> Option<ThreadId> {
        *self.thread.try_lock().ok()?
    }
}

/// [`ThreadId::current`] without its system call.
#[inline]
pub(super) fn current_thread() -> ThreadId {
    thread_local!(static CURRENT: Cell<Option<ThreadId>> = const { Cell::new(None) });
    CURRENT.get().unwrap_or_else(|| {
        let current = ThreadId::current();
        CURRENT.set(Some(current));
        current
    })
}
