//! A lock's name, and the options for taking it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;

use super::lease::LEASE_RANGE;
use super::observed::Observed;
use super::store::Key;
use super::{Error, ErrorKind, Locks, Owner, Result, blocking};
use crate::Progress;

/// A named lock, and the options for taking it. It holds nothing, and can be used many times.
#[derive(Clone)]
#[must_use]
pub struct Lock {
    pub(super) locks: Locks,
    pub(super) key: Key,
    pub(super) wait: Option<Duration>,
    pub(super) lease: Duration,
    pub(super) expire_after: Option<Duration>,
    pub(super) is_fenced: bool,
    pub(super) waits_out_failover: bool,
    pub(super) progress: Option<Progress>,
    pub(super) cancel: Option<Cancel>,
    pub(super) owner: Option<Owner>,
}

impl Lock {
    pub(super) fn new(locks: Locks, key: Key) -> Self {
        Self {
            lease: locks.0.lease,
            locks,
            key,
            wait: None,
            expire_after: None,
            is_fenced: false,
            waits_out_failover: false,
            progress: None,
            cancel: None,
            owner: None,
        }
    }

    /// Gives up with [`ErrorKind::Busy`] after `limit`. Zero is one try; the default is no limit.
    pub fn wait(mut self, limit: Duration) -> Self {
        self.wait = Some(limit);
        self
    }

    /// How long the lock outlives its last renewal, from 10 ms to 365 days.
    ///
    /// It is renewed every third of this. The default is the client's, 30 s unless set.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// Lets the lock expire after `time`, from 10 ms to 365 days, and never renews it.
    pub fn expire_after(mut self, time: Duration) -> Self {
        self.expire_after = Some(time);
        self
    }

    /// Takes a fencing [`token`](super::Hold::token) with the lock.
    pub fn fenced(mut self) -> Self {
        self.is_fenced = true;
        self
    }

    /// Renews the lock only while `watch` is neither stalled nor ended.
    pub fn bound_to(mut self, watch: &impl AsRef<Progress>) -> Self {
        self.progress = Some(watch.as_ref().clone());
        self
    }

    /// After a restart or failover of the store, leaves the lock alone for one lease.
    ///
    /// The store may have forgotten a holder that does not know it yet. This applies when the
    /// client last found the lock busy, in this call or an earlier one with the option.
    pub fn wait_out_failover(mut self) -> Self {
        self.waits_out_failover = true;
        self
    }

    /// Gives up with [`ErrorKind::Cancelled`] as soon as `cancel` is set off.
    ///
    /// If a try is under way, taking it back may take up to a second.
    pub fn cancel_on(mut self, cancel: &Cancel) -> Self {
        self.cancel = Some(cancel.clone());
        self
    }

    /// Takes the lock for `owner`, who re-enters it if it is already theirs.
    pub fn owner(mut self, owner: &Owner) -> Self {
        self.owner = Some(owner.clone());
        self
    }

    /// The lock's name, without the client's prefix.
    pub fn name(&self) -> &str {
        self.key.name()
    }

    /// How long the store keeps the lock after granting it: `expire_after`, or else the lease.
    pub fn lease_time(&self) -> Duration {
        self.expire_after.unwrap_or(self.lease)
    }

    /// Checks the name and the lease, as every request does first. It does no I/O.
    pub fn validate(&self) -> Result<()> {
        self.locks.0.store.check_name(&self.key)?;
        check_lease(self.lease)?;
        self.expire_after.map_or(Ok(()), check_lease)
    }

    /// The same lock and options, for callers without a runtime. The thread replaces any owner.
    pub fn blocking(&self) -> blocking::Lock {
        blocking::Lock(self.clone())
    }
}

pub(super) fn check_lease(lease: Duration) -> Result<()> {
    if LEASE_RANGE.contains(&lease) {
        return Ok(());
    }
    let lease = format_duration(lease);
    let fault = format_args!("a lease of {lease} is out of range: it must be 10ms to 365 days");
    Err(Error::new(ErrorKind::InvalidLease, fault))
}

impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lock = f.debug_struct("Lock");
        lock.field("name", &self.name()).field("wait", &self.wait).field("lease", &self.lease);
        lock.field("expire_after", &self.expire_after).finish_non_exhaustive()
    }
}

/// Abandons waits from another thread. See [`Lock::cancel_on`].
#[derive(Clone, Default)]
pub struct Cancel(Arc<Observed<bool>>);

impl Cancel {
    /// One that has not been set off.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends the waits that were given this, now and in future. Locks already held are unaffected.
    pub fn cancel(&self) {
        *self.0.lock() = true;
        self.0.announce();
    }

    pub(super) async fn cancelled(&self) {
        self.0.until(|is_cancelled| is_cancelled.then_some(())).await;
    }
}

impl fmt::Debug for Cancel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cancel").field(&*self.0.lock()).finish()
    }
}
