//! The memory that a watch and the scanner share.
//!
//! The owner writes `beat`, `allowance` and `end`. The scanner clears `beat` and writes the rest.
//! Anyone may read.
//!
//! The owner beats before it changes `allowance` or `end`, and releases that change. The scanner
//! acquires those two before it takes the beat. So it never holds an old silence against a new,
//! shorter allowance, and never misses the last beat of a watch that has ended.

use std::panic::Location;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use heeler_inspect::{Diagnosis, ThreadId};

use super::clock::{Nanos, nanos};
use super::diagnose::Exam;
use super::group::Group;
use super::ladder::Limits;
use super::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicU64};
use crate::Event;
use crate::stats::{WatchState, WatchStats};

pub(super) type Place = &'static Location<'static>;

/// The allowance of a watch outside any scope.
pub(super) const NO_ALLOWANCE: Nanos = 0;
/// The allowance of a watch that may wait for ever.
pub(super) const IDLE: Nanos = Nanos::MAX;

/// Stands for the place of a beat that did not come from the user's code.
static NOWHERE: Place = Location::caller();

/// What the scanner learns by asking a [`Subject`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pulse {
    /// Nothing new. Beats and scopes made through the watch's handle still count.
    Silent,
    Beat,
    Idle,
    /// It has ended for good, and that is no fault.
    Gone,
}

/// Something watched that is more than a plain thread or task.
///
/// The methods from `pulse` to `may_kill` run on the scanner, so they must not block, allocate or
/// run the application's code.
pub(crate) trait Subject: Send + Sync {
    /// Asked at each scan, for things that cannot beat by themselves.
    fn pulse(&self) -> Pulse {
        Pulse::Silent
    }

    /// The thread that does the work now.
    fn thread(&self) -> Option<ThreadId> {
        None
    }

    /// Whether it runs, but only to fail.
    fn is_failing(&self) -> bool {
        false
    }

    /// Whether a silence past `limit` may be a backlog that it is working through. Liveness probes
    /// then pass, since a failed one ends in a kill too.
    fn may_be_saturated(&self, _limit: Duration) -> bool {
        false
    }

    /// A veto on a kill or a multikill at `limit`. It is asked again at each scan.
    fn may_kill(&self, _limit: Duration) -> bool {
        true
    }

    /// Explains a silence. `None` leaves that to the usual look at `thread`.
    fn diagnose(&self, _exam: &mut Exam<'_>) -> Option<Diagnosis> {
        None
    }

    /// Adds what else it knows to an event that is about to be reported.
    fn annotate(&self, _event: &mut Event) {}

    /// How much longer than usual `diagnose` may take. A kill grants no more.
    fn patience(&self) -> Duration {
        Duration::ZERO
    }

    /// Called once a stall has been diagnosed and reported. It must not block.
    fn handle_stall(&self) {}
}

pub(super) enum Target {
    /// A thread, or a task if there is none.
    Plain(Option<ThreadId>),
    Custom(Arc<dyn Subject>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Finished = 1,
    Abandoned,
    Dropped,
    Panicked,
}

/// One look at a slot.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    beat: Option<Place>,
    pub allowance: Nanos,
    pub end: Option<End>,
}

impl Reading {
    /// Whether the silence, if there was one, is over.
    pub fn is_alive(&self) -> bool {
        self.beat.is_some() || self.allowance == IDLE
    }

    pub fn place(&self) -> Option<Place> {
        self.beat.filter(|&place| !ptr::eq(place, NOWHERE))
    }
}

/// A watch's own thresholds. The fatal ones belong to its group.
#[derive(Clone, Copy)]
pub(super) struct Grace {
    pub miss: Nanos,
    pub stall: Nanos,
    /// The allowance until the first beat.
    pub start: Nanos,
}

/// The open scopes, innermost last, each with a number and its allowance.
type Scopes = Vec<(u64, Nanos)>;

/// What every pass reads comes first, because a pass over many slots is bound by memory.
#[repr(C)]
pub(super) struct Slot {
    beat: AtomicPtr<Location<'static>>,
    allowance: AtomicU64,
    /// The time of the scan that saw the last beat.
    pub check_in: AtomicU64,
    end: AtomicU8,
    state: AtomicU8,
    /// Where the slot is in its lane.
    pub index: AtomicU32,
    pub target: Target,
    pub grace: Grace,
    pub group: Arc<Group>,
    pub name: Arc<str>,
    pub misses: AtomicU32,
    pub stalls: AtomicU32,
    /// Boxed because few watches have any. The scanner never touches it.
    scopes: OnceLock<Box<Mutex<Scopes>>>,
}

impl Slot {
    pub fn new(name: Arc<str>, group: Arc<Group>, grace: Grace, target: Target) -> Self {
        let starting = grace.start != NO_ALLOWANCE;
        let state = if starting { WatchState::Starting } else { WatchState::Running };
        Self {
            beat: AtomicPtr::default(),
            allowance: AtomicU64::new(NO_ALLOWANCE),
            end: AtomicU8::new(0),
            state: AtomicU8::new(state as u8),
            check_in: AtomicU64::new(0),
            index: AtomicU32::new(u32::MAX),
            misses: AtomicU32::new(0),
            stalls: AtomicU32::new(0),
            scopes: OnceLock::new(),
            name,
            group,
            grace,
            target,
        }
    }

    #[inline]
    pub fn beat(&self, place: Place) {
        self.beat.store(ptr::from_ref(place).cast_mut(), Relaxed);
    }

    #[inline]
    pub fn allow(&self, allowance: Nanos, place: Option<Place>) {
        self.beat(place.unwrap_or(NOWHERE));
        self.allowance.store(allowance, Release);
    }

    pub fn scopes(&self) -> MutexGuard<'_, Scopes> {
        super::lock(self.scopes.get_or_init(Box::default))
    }

    /// Ends the watch, and says whether it was still alive.
    pub fn end(&self, end: End) -> bool {
        self.end.compare_exchange(0, end as u8, Release, Relaxed).is_ok()
    }

    #[inline]
    pub fn ended(&self) -> Option<End> {
        let ends = [End::Finished, End::Abandoned, End::Dropped, End::Panicked];
        ends.get(usize::from(self.end.load(Acquire)).wrapping_sub(1)).copied()
    }

    /// Takes the pending beat. Only the scanner calls this.
    #[inline]
    pub fn read(&self) -> Reading {
        let idle = self.ask_subject() == Pulse::Idle;
        let end = self.ended();
        let allowance = if idle { IDLE } else { self.allowance.load(Acquire) };
        // Looking first leaves a silent watch's cache line shared.
        let beat = match self.beat.load(Relaxed).is_null() {
            true => ptr::null_mut(),
            false => self.beat.swap(ptr::null_mut(), Relaxed),
        };
        // SAFETY: `beat` only ever holds null or a pointer made from a `&'static Location`.
        #[allow(unsafe_code)]
        let beat = unsafe { beat.cast_const().as_ref() };
        Reading { beat, allowance, end }
    }

    /// Turns the subject's answer into what an owner would have written. Only the scanner calls this.
    #[inline]
    pub fn ask_subject(&self) -> Pulse {
        let pulse = self.subject().map_or(Pulse::Silent, |subject| subject.pulse());
        match pulse {
            Pulse::Silent => {}
            Pulse::Beat | Pulse::Idle => self.beat(NOWHERE),
            Pulse::Gone => _ = self.end(End::Finished),
        }
        pulse
    }

    /// Whether nothing has happened since the last scan.
    pub fn is_quiet(&self) -> bool {
        self.ended().is_none()
            && self.allowance.load(Acquire) != IDLE
            && self.beat.load(Relaxed).is_null()
    }

    /// Whether the silence that began at `check_in` goes on.
    pub fn is_silent_since(&self, check_in: Nanos) -> bool {
        self.is_quiet() && self.check_in.load(Relaxed) == check_in
    }

    pub fn allowance(&self) -> Nanos {
        self.allowance.load(Acquire)
    }

    /// The thresholds in force under a scope's `allowance`.
    #[inline]
    pub fn limits(&self, allowance: Nanos, started: bool) -> Limits {
        let Grace { miss, stall, start } = self.grace;
        let limits = Limits { miss, stall, multikill: self.group.multikill, kill: self.group.kill };
        match if allowance == NO_ALLOWANCE && !started { start } else { allowance } {
            NO_ALLOWANCE | IDLE => limits,
            allowance => limits.starting_at(allowance),
        }
    }

    #[inline]
    pub fn set_state(&self, state: WatchState) {
        self.state.store(state as u8, Relaxed);
    }

    /// Whether a silence has been reported, and its end has not.
    pub fn has_open_episode(&self) -> bool {
        [WatchState::Missed as u8, WatchState::Stalled as u8].contains(&self.state.load(Relaxed))
    }

    /// The last scan's verdict, brought up to date with what the owner has done since.
    pub fn state(&self) -> WatchState {
        use WatchState::*;
        let stored = self.state.load(Relaxed);
        let known = [Starting, Idle, Missed, Stalled, Dead];
        match known.into_iter().find(|&state| state as u8 == stored).unwrap_or(Running) {
            Dead => Dead,
            _ if self.allowance() == IDLE => Idle,
            _ if !self.beat.load(Relaxed).is_null() => Running,
            Stalled if self.subject().is_some_and(|subject| subject.is_failing()) => Failing,
            state => state,
        }
    }

    #[inline]
    pub fn subject(&self) -> Option<&dyn Subject> {
        match &self.target {
            Target::Plain(_) => None,
            Target::Custom(subject) => Some(&**subject),
        }
    }

    pub fn thread(&self) -> Option<ThreadId> {
        match &self.target {
            Target::Plain(thread) => *thread,
            Target::Custom(subject) => subject.thread(),
        }
    }

    pub fn may_be_saturated(&self) -> bool {
        let limit = Duration::from_nanos(self.grace.stall);
        self.subject().is_some_and(|subject| subject.may_be_saturated(limit))
    }

    pub fn may_kill(&self, limit: Nanos) -> bool {
        self.subject().is_none_or(|subject| subject.may_kill(Duration::from_nanos(limit)))
    }

    /// Often enough that a threshold is seen to pass at most 5% late.
    pub fn scan_interval(&self) -> Nanos {
        const FINEST: Nanos = nanos(Duration::from_millis(1));
        const COARSEST: Nanos = nanos(Duration::from_secs(3));
        let first = |started| self.limits(NO_ALLOWANCE, started).first();
        let interval = (first(false).min(first(true)) / 20).clamp(FINEST, COARSEST);
        // Keeping four bits lets watches with nearly the same limit share a lane.
        let dropped = interval.ilog2() - 3;
        interval >> dropped << dropped
    }

    pub fn stats(&self, now: Nanos) -> WatchStats {
        let state = self.state();
        let limits = self.limits(self.allowance(), state != WatchState::Starting);
        let silent = now.saturating_sub(self.check_in.load(Relaxed));
        let counts = self.is_quiet() || state == WatchState::Dead;
        WatchStats {
            name: self.name.clone(),
            group: self.group.name.clone(),
            state,
            silent: Duration::from_nanos(if counts { silent } else { 0 }),
            limit: Duration::from_nanos(limits.stall),
            misses: self.misses.load(Relaxed).into(),
            stalls: self.stalls.load(Relaxed).into(),
        }
    }
}
