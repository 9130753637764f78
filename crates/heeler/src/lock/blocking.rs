//! The lock for code without an async runtime.
//!
//! It mirrors the [async API](super), whose documentation applies. The owner is the calling
//! thread: a thread that holds a lock can take it again, and a [`Guard`] stays on its thread.
//!
//! ```no_run
//! use heeler::lock::blocking::Locks;
//!
//! let locks = Locks::connect("redis://127.0.0.1:6379")?;
//! let guard = locks.lock("orders").acquire()?;
//! guard.check()?;
//! guard.release()?;
//! # Ok::<(), heeler::lock::Error>(())
//! ```

use std::marker::PhantomData;
use std::ops::Deref;
use std::time::{Duration, SystemTime};

use super::{Builder, Cancel, Hold, Mark, Owner, Result, Status};
use crate::Progress;

thread_local! {
    static THIS_THREAD: Owner = Owner::new();
}

/// A client of one lock store. Clones share its connections and its renewing thread.
#[derive(Clone, Debug)]
pub struct Locks(pub(super) super::Locks);

/// A named lock, and the options for taking it. It holds nothing, and can be used many times.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lock(pub(super) super::Lock);

/// A lock held by this thread. It has every method of [`Hold`].
///
/// Dropping it releases the lock, and waits up to a second for the store to confirm that.
///
/// ```compile_fail,E0277
/// fn send(guard: heeler::lock::blocking::Guard) {
///     std::thread::spawn(move || drop(guard));
/// }
/// ```
#[derive(Debug)]
#[must_use = "dropping the guard releases the lock"]
pub struct Guard {
    inner: Option<super::Guard>,
    hold: Hold,
    _stays_on_thread: PhantomData<*const ()>,
}

impl Locks {
    /// Connects with the default settings. See [`super::Locks::builder`] for the URL.
    pub fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder(url).connect_blocking()
    }

    /// Starts on a client's settings. End with [`Builder::connect_blocking`].
    pub fn builder(url: impl AsRef<str>) -> Builder {
        super::Locks::builder(url)
    }

    /// The same client, for async callers.
    pub fn as_async(&self) -> &super::Locks {
        &self.0
    }

    /// Names a lock. Nothing is sent until it is used.
    pub fn lock(&self, name: impl AsRef<str>) -> Lock {
        Lock(self.0.lock(name))
    }

    /// See [`super::Locks::list`].
    pub fn list(&self) -> Result<Vec<Status>> {
        self.0.block_on(self.0.list())
    }

    /// See [`super::Locks::read_mark`].
    pub fn read_mark(&self, name: impl AsRef<str>) -> Result<Mark> {
        self.0.block_on(self.0.read_mark(name.as_ref()))
    }

    /// See [`super::Locks::write_mark`].
    pub fn write_mark(&self, name: impl AsRef<str>, ends: SystemTime) -> Result<()> {
        self.0.block_on(self.0.write_mark(name.as_ref(), ends))
    }
}

impl Lock {
    /// See [`super::Lock::wait`].
    pub fn wait(self, limit: Duration) -> Self {
        Self(self.0.wait(limit))
    }

    /// See [`super::Lock::lease`].
    pub fn lease(self, lease: Duration) -> Self {
        Self(self.0.lease(lease))
    }

    /// See [`super::Lock::expire_after`].
    pub fn expire_after(self, time: Duration) -> Self {
        Self(self.0.expire_after(time))
    }

    /// See [`super::Lock::fenced`].
    pub fn fenced(self) -> Self {
        Self(self.0.fenced())
    }

    /// See [`super::Lock::bound_to`].
    pub fn bound_to(self, watch: &impl AsRef<Progress>) -> Self {
        Self(self.0.bound_to(watch))
    }

    /// See [`super::Lock::wait_out_failover`].
    pub fn wait_out_failover(self) -> Self {
        Self(self.0.wait_out_failover())
    }

    /// See [`super::Lock::cancel_on`].
    pub fn cancel_on(self, cancel: &Cancel) -> Self {
        Self(self.0.cancel_on(cancel))
    }

    /// The lock's name, without the client's prefix.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// See [`super::Lock::lease_time`].
    pub fn lease_time(&self) -> Duration {
        self.0.lease_time()
    }

    /// See [`super::Lock::validate`].
    pub fn validate(&self) -> Result<()> {
        self.0.validate()
    }

    /// Takes the lock, or re-enters it. See [`super::Lock::acquire`].
    pub fn acquire(&self) -> Result<Guard> {
        self.0.locks.block_on(self.for_this_thread().acquire()).map(Guard::new)
    }

    /// Takes the lock if it is free now, or re-enters it.
    pub fn try_acquire(&self) -> Result<Option<Guard>> {
        Ok(self.0.locks.block_on(self.for_this_thread().try_acquire())?.map(Guard::new))
    }

    /// See [`super::Lock::status`].
    pub fn status(&self) -> Result<Option<Status>> {
        self.0.locks.block_on(self.0.status())
    }

    /// Whether anyone holds the lock.
    pub fn is_locked(&self) -> Result<bool> {
        self.0.locks.block_on(self.0.is_locked())
    }

    /// See [`super::Lock::remaining`].
    pub fn remaining(&self) -> Result<Option<Duration>> {
        self.0.locks.block_on(self.0.remaining())
    }

    /// Whether the store has the lock as held by this thread.
    pub fn is_held(&self) -> Result<bool> {
        self.0.locks.block_on(self.for_this_thread().is_held())
    }

    /// How many times this thread has entered the lock, according to the store.
    pub fn hold_count(&self) -> Result<u32> {
        self.0.locks.block_on(self.for_this_thread().hold_count())
    }

    /// See [`super::Lock::force_release`].
    pub fn force_release(&self) -> Result<bool> {
        self.0.locks.block_on(self.0.force_release())
    }

    fn for_this_thread(&self) -> super::Lock {
        // A thread that is running its destructors may have lost its identity already.
        super::Lock { owner: THIS_THREAD.try_with(Owner::clone).ok(), ..self.0.clone() }
    }
}

impl Guard {
    fn new(inner: super::Guard) -> Self {
        Self { hold: inner.hold(), inner: Some(inner), _stays_on_thread: PhantomData }
    }

    /// A view of the hold, for other threads.
    pub fn hold(&self) -> Hold {
        self.hold.clone()
    }

    /// See [`super::Guard::release`].
    pub fn release(self) -> Result<()> {
        self.release_and_yield(Duration::ZERO)
    }

    /// See [`super::Guard::release_and_yield`].
    pub fn release_and_yield(mut self, head_start: Duration) -> Result<()> {
        let Some(inner) = self.inner.take() else { return Ok(()) };
        inner.locks().clone().block_on(inner.release_and_yield(head_start))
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
        if let Some((mut exit, _)) = self.inner.as_mut().and_then(super::Guard::leave) {
            drop(exit.depart());
        }
    }
}
