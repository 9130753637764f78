//! Tying the job's life to the lease of its lock.

use std::sync::{Arc, mpsc};

use heeler::lock::{Hold, Loss};

use super::Timing;
use crate::run::guard::{Deadline, Guard, Order};
use crate::run::inbox::{Message, Postbox, spawn};
use crate::run::sys::uptime;

/// A view of the lock while we hold it.
#[derive(Clone)]
pub struct Lease {
    pub(super) hold: Hold,
    pub(super) timing: Timing,
}

impl Lease {
    pub fn fence(&self) -> Option<u64> {
        self.hold.token()
    }

    pub fn loss(&self) -> Option<Loss> {
        self.hold.check().err()
    }

    pub fn deadline(&self) -> Deadline {
        // The clock is read first, so that a freeze between the two reads errs on the early side.
        let now = uptime();
        self.timing.deadline(now + self.hold.time_left())
    }

    /// Calls `start_job`, and from then on passes each renewal to the guard.
    pub fn keep_extending(
        &self,
        guard: &Arc<Guard>,
        postbox: &Postbox,
        start_job: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (lease, guard, postbox) = (self.clone(), Arc::clone(guard), postbox.clone());
        let (starting, started) = mpsc::channel::<()>();
        // The thread comes first, so that nothing can fail once the job runs.
        spawn("heeler-lease", move || {
            let _ = started.recv();
            let mut seen = 0;
            while let Ok(renewals) = lease.hold.wait_for_renewal(seen, lease.timing.lease) {
                seen = renewals;
                guard.order(Order::Extend(lease.deadline()));
            }
            postbox.post(Message::Wake);
        })?;
        start_job()?;
        drop(starting);
        Ok(())
    }
}
