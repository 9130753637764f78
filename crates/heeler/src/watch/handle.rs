//! What watched code holds.

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use super::clock::{Nanos, nanos};
use super::inbox::Message;
use super::slot::{End, IDLE, NO_ALLOWANCE, Place, Slot};
use crate::stats::WatchState;

/// Marks a watch on the thread that made it. It is not `Send`, so its stack is the right one.
#[derive(Debug)]
pub struct OnThread(PhantomData<*const ()>);

/// Marks a watch on work that may move between threads.
#[derive(Debug)]
pub struct OnTask(());

/// A watch on an async task, on any executor. Its reports give the place of the last beat.
pub type TaskWatch = Watch<OnTask>;

/// Something that must make progress. Dropping it without [`finish`](Self::finish) reports `died`.
#[must_use = "dropping a watch reports that its loop died"]
pub struct Watch<K = OnThread> {
    // Only a pointer, so that a loop can keep it in a register.
    progress: Progress,
    kind: PhantomData<K>,
}

impl<K> Watch<K> {
    pub(super) fn register(slot: Slot) -> Self {
        let slot = Arc::new(slot);
        slot.group.inbox.send(Message::Add(slot.clone()));
        Self { progress: Progress(slot), kind: PhantomData }
    }

    #[inline]
    fn slot(&self) -> &Slot {
        &self.progress.0
    }

    /// Proves progress, and records the caller's place in the source. It is a single store.
    ///
    /// Call it after a success. A loop that beats after errors too can fail for ever unseen.
    #[inline]
    #[track_caller]
    pub fn beat(&self) {
        self.slot().beat(Location::caller());
    }

    /// Declares a wait that may last for ever, such as for the next job on a queue.
    ///
    /// Entering and leaving a scope are beats, so keep the sleep before a retry outside it.
    #[track_caller]
    pub fn idle(&self) -> Scope<'_, K> {
        self.enter(IDLE)
    }

    /// Declares slow work: in the scope the first threshold is `limit`, and the others move with it.
    ///
    /// Scopes nest, and leaving one restores the limit around it. The scanner keeps the pace of the
    /// watch's own limit, so use a [`Deadline`] for a much shorter one.
    #[track_caller]
    pub fn allow(&self, limit: Duration) -> Scope<'_, K> {
        const CENTURY: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
        self.enter(nanos(limit.clamp(Duration::from_millis(1), CENTURY)))
    }

    #[track_caller]
    fn enter(&self, allowance: Nanos) -> Scope<'_, K> {
        let place = Location::caller();
        let mut scopes = self.slot().scopes();
        let number = scopes.last().map_or(0, |(number, _)| number + 1);
        scopes.push((number, allowance));
        self.slot().allow(allowance, Some(place));
        Scope { watch: self, number, place }
    }

    /// Goes idle or back to work without a scope, for an event loop's hooks. Either is a beat.
    #[inline]
    pub(crate) fn set_idle(&self, idle: bool, place: Option<Place>) {
        self.slot().allow(if idle { IDLE } else { NO_ALLOWANCE }, place);
    }

    /// Beats, and allows `limit` until the next such call.
    #[cfg(feature = "tokio")]
    pub(crate) fn set_allowance(&self, limit: Duration, place: Option<Place>) {
        self.slot().allow(nanos(limit), place);
    }

    /// Ends the watch because its work is done.
    pub fn finish(self) {
        self.end(End::Finished);
    }

    /// Ends the watch of work that has failed and that the caller is going to restart.
    ///
    /// Nothing is reported and liveness probes pass. The watch is listed as dead until another of
    /// the same name beats, which reports `recovered`.
    pub fn abandon(self) {
        self.end(End::Abandoned);
    }

    fn end(&self, end: End) {
        let slot = self.slot();
        if slot.end(end) && (end != End::Finished || slot.has_open_episode()) {
            slot.group.inbox.send(Message::Look(self.progress.0.clone()));
        }
    }
}

impl<K> Drop for Watch<K> {
    fn drop(&mut self) {
        self.end(if std::thread::panicking() { End::Panicked } else { End::Dropped });
    }
}

impl<K> AsRef<Progress> for Watch<K> {
    fn as_ref(&self) -> &Progress {
        &self.progress
    }
}

impl<K> fmt::Debug for Watch<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watch").field(&self.slot().name).finish()
    }
}

/// A declared wait, from [`Watch::idle`] or [`Watch::allow`]. It ends when dropped.
#[derive(Debug)]
#[must_use = "the scope ends when this is dropped"]
pub struct Scope<'a, K = OnThread> {
    watch: &'a Watch<K>,
    number: u64,
    place: Place,
}

impl<K> Drop for Scope<'_, K> {
    fn drop(&mut self) {
        let mut scopes = self.watch.slot().scopes();
        scopes.retain(|&(number, _)| number != self.number);
        let outer = scopes.last().map_or(NO_ALLOWANCE, |&(_, allowance)| allowance);
        self.watch.slot().allow(outer, Some(self.place));
    }
}

/// A time limit on one piece of work. It simply ends when dropped.
#[derive(Debug)]
#[must_use = "the deadline ends when this is dropped"]
pub struct Deadline<K = OnThread>(pub(super) Watch<K>);

impl<K> Drop for Deadline<K> {
    fn drop(&mut self) {
        self.0.end(End::Finished);
    }
}

impl<K> AsRef<Progress> for Deadline<K> {
    fn as_ref(&self) -> &Progress {
        &self.0.progress
    }
}

/// A view of a watch that any thread may hold. Get one with `watch.as_ref().clone()`.
#[derive(Clone)]
pub struct Progress(Arc<Slot>);

impl Progress {
    /// Whether it has stalled and not beaten since.
    pub fn is_stalled(&self) -> bool {
        matches!(self.0.state(), WatchState::Stalled | WatchState::Failing)
    }

    /// Whether it has finished, died or been abandoned.
    pub(crate) fn has_ended(&self) -> bool {
        self.0.ended().is_some()
    }

    pub(crate) fn beat_at(&self, place: Place) {
        self.0.beat(place);
    }

    /// Ends the process on this watch's account, as a kill does.
    pub(crate) fn condemn(&self) {
        self.0.group.inbox.send(Message::Condemn(self.0.clone()));
    }
}

impl AsRef<Self> for Progress {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Progress").field(&self.0.name).field(&self.0.state()).finish()
    }
}
