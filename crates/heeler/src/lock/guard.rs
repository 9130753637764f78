//! The handle that keeps a lock.

use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use super::exit::Exit;
use super::store::Claim;
use super::{Error, ErrorKind, Hold, Lock, Locks, Loss, Owner, Result};

/// A held lock. It has every method of [`Hold`].
///
/// Dropping it releases the lock without holding up the task. If the runtime shuts down first, as
/// at the end of `main`, the shutdown waits up to a second for the release.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard {
    hold: Hold,
    locks: Locks,
    owner: Option<Owner>,
    /// This guard's entry in the hold, until it leaves.
    entry: Option<Claim>,
}

impl Guard {
    pub(super) fn new(lock: &Lock, hold: Hold, entry: Claim) -> Self {
        Self { hold, locks: lock.locks.clone(), owner: lock.owner.clone(), entry: Some(entry) }
    }

    /// A view of the hold, for other tasks and threads.
    pub fn hold(&self) -> Hold {
        self.hold.clone()
    }

    /// Releases the lock, or one level of a re-entered one.
    ///
    /// Fails with [`ErrorKind::Lost`] if the hold had already ended. After any other error the
    /// lock is no longer renewed, and expires.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is the same as dropping the guard.
    pub async fn release(self) -> Result<()> {
        self.release_and_yield(Duration::ZERO).await
    }

    /// Releases the lock, and gives other processes that wait for it a head start.
    ///
    /// If there are any, this client does not take the lock again for `head_start`, or until it
    /// has seen another holder.
    pub async fn release_and_yield(mut self, head_start: Duration) -> Result<()> {
        super::store::runtime()?;
        let Some((exit, status)) = self.leave() else { return Ok(()) };
        let outcome = exit.yielding(head_start).run().await;
        let loss = match (status, outcome) {
            (Ok(()), Ok(true)) => return Ok(()),
            (Err(loss), _) => loss,
            (Ok(()), Ok(false)) => Loss::Removed,
            (Ok(()), Err(error)) => {
                return Err(error.context(format_args!("cannot release lock {:?}", self.name())));
            }
        };
        let fault = format_args!("lock {:?} was lost before its release: {loss}", self.name());
        Err(Error::new(ErrorKind::Lost, fault))
    }

    /// Takes this guard out of the hold. Gives what the store must be told, and how the hold stood.
    pub(super) fn leave(&mut self) -> Option<(Exit, Result<(), Loss>)> {
        let entry = self.entry.take()?;
        let (remaining, status, now) = self.hold.update(|state, now| {
            let status = state.lease.status(now).map(drop);
            state.entries.retain(|other| other.claim != entry);
            if state.entries.is_empty() {
                state.lease.end(Loss::Released);
            }
            (state.entries.len(), status, now)
        });
        self.locks.0.keeper.refile(&self.hold, now);
        if let (0, Some(owner)) = (remaining, &self.owner) {
            owner.forget(&self.locks, &self.hold);
        }
        Some((Exit::of_hold(&self.locks, &self.hold, remaining, status.is_ok()), status))
    }

    pub(super) fn locks(&self) -> &Locks {
        &self.locks
    }
}

impl Deref for Guard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.hold
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        drop(self.leave());
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.hold).finish()
    }
}
