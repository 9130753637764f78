//! Where the beats of one run go.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};
use std::time::Instant;

use heeler::TaskWatch;

/// A handle on the run's watch, shared by the threads that hear beats.
#[derive(Clone, Default)]
pub struct Pulse(Arc<State>);

#[derive(Default)]
struct State {
    watch: RwLock<Option<TaskWatch>>,
    is_condemned: AtomicBool,
    first_beat: OnceLock<Instant>,
    remark: Mutex<Option<String>>,
}

impl Pulse {
    pub fn begin(&self, watch: TaskWatch) {
        *self.0.watch.write().unwrap_or_else(PoisonError::into_inner) = Some(watch);
    }

    /// Takes the watch back, once no one is looking at it. Later beats go nowhere.
    pub fn end(&self) -> Option<TaskWatch> {
        self.0.watch.write().unwrap_or_else(PoisonError::into_inner).take()
    }

    pub fn watch(&self) -> RwLockReadGuard<'_, Option<TaskWatch>> {
        self.0.watch.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn beat(&self) {
        if let Some(watch) = &*self.watch() {
            self.beat_on(watch);
        }
    }

    /// For a caller that holds [`Pulse::watch`] already.
    pub fn beat_on(&self, watch: &TaskWatch) {
        if !self.is_condemned() {
            self.0.first_beat.get_or_init(Instant::now);
            watch.beat();
        }
    }

    pub fn first_beat(&self) -> Option<Instant> {
        self.0.first_beat.get().copied()
    }

    /// The job is going to be stopped. What it says while we look at it, or as it dies, is no
    /// recovery.
    pub fn condemn(&self) {
        self.0.is_condemned.store(true, SeqCst);
    }

    pub fn is_condemned(&self) -> bool {
        self.0.is_condemned.load(SeqCst)
    }

    /// Keeps a phrase that would help to explain a stall, such as why a probe failed.
    pub fn set_remark(&self, remark: Option<String>) {
        *self.0.remark.lock().unwrap_or_else(PoisonError::into_inner) = remark;
    }

    pub fn remark(&self) -> Option<String> {
        self.0.remark.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
