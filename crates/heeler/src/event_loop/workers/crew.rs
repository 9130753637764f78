//! What the watches of one runtime share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor, RuntimeMetrics, worker_index};
use tokio::task::AbortHandle;

use super::seats::Seats;
use super::turns::Counters;
use crate::Policy;
use crate::watch::Hub;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// Somebody else's runtime, whose workers may run many tasks in one turn.
    Handle,
    /// A runtime with hooks, whose workers run one task in a turn.
    Built,
}

pub(super) struct Crew {
    pub handle: Handle,
    metrics: RuntimeMetrics,
    pub seats: Arc<Seats>,
    pub form: Form,
    pub is_current_thread: bool,
    /// The watches were made by a worker of this runtime.
    pub watched_from_within: bool,
    /// The policy's shortest limit.
    pub first_limit: Duration,
    pub hub: Hub,
    pub attendant: OnceLock<Thread>,
    disbanded: AtomicBool,
}

impl Crew {
    pub fn new(handle: &Handle, form: Form, policy: &Policy, hub: Hub) -> Self {
        let seats = Seats::of(handle);
        let is_current_thread = handle.runtime_flavor() == RuntimeFlavor::CurrentThread;
        let is_within = Handle::try_current().is_ok_and(|current| current.id() == handle.id());
        let watched_from_within = is_within && worker_index().is_some();
        if watched_from_within {
            seats.sign_in();
        } else if is_current_thread && seats.thread(0).is_none() {
            // The likeliest driver. No report rests on the guess until a survey bears it out.
            seats.take(0);
        }
        let limits = [policy.stall, policy.multikill, policy.kill];
        Self {
            handle: handle.clone(),
            metrics: handle.metrics(),
            seats,
            form,
            is_current_thread,
            watched_from_within,
            first_limit: limits.into_iter().filter(|on| !on.is_zero()).fold(policy.miss, Ord::min),
            hub,
            attendant: OnceLock::new(),
            disbanded: AtomicBool::new(false),
        }
    }

    pub fn counters(&self, index: usize) -> Counters {
        Counters {
            parks_and_unparks: self.metrics.worker_park_unpark_count(index),
            busy: self.metrics.worker_total_busy_duration(index),
            drives: self.seats.drives(),
        }
    }

    /// Whether a silence is one task's doing.
    pub fn is_exact(&self) -> bool {
        self.form == Form::Built && self.seats.is_driven()
    }

    /// Spawns a task that never wakes. A shutdown drops it, which is the only sign of one.
    pub fn spawn_sentinel(self: &Arc<Self>) -> AbortHandle {
        struct Sentinel(Arc<Crew>);

        impl Drop for Sentinel {
            fn drop(&mut self) {
                self.0.disband();
            }
        }

        let sentinel = Sentinel(self.clone());
        let task = self.handle.spawn(async move {
            let _sentinel = sentinel;
            std::future::pending::<()>().await;
        });
        task.abort_handle()
    }

    pub fn disband(&self) {
        self.disbanded.store(true, Relaxed);
        self.wake_attendant();
    }

    pub fn is_disbanded(&self) -> bool {
        self.disbanded.load(Relaxed)
    }

    pub fn wake_attendant(&self) {
        if let Some(attendant) = self.attendant.get() {
            attendant.unpark();
        }
    }
}
