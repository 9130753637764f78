//! Typed statistics, read with [`Watchdog::snapshot`](crate::Watchdog::snapshot).

mod histogram;

use std::sync::Arc;
use std::time::Duration;

use crate::Event;
pub use histogram::Histogram;
pub(crate) use histogram::Recorder;

/// Something that adds its own figures to each snapshot. It must not wait on application code.
pub(crate) trait Source: Send + Sync {
    fn report(&self, snapshot: &mut Snapshot);
}

/// Everything that a watchdog knows at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    /// The main thread's group, the workers', each named group, and `default` for grace watches.
    pub groups: Vec<GroupStats>,
    /// Every live watch, and those that died and have not been replaced.
    pub watches: Vec<WatchStats>,
    /// Event loops that record histograms.
    pub loops: Vec<LoopStats>,
    /// Running pollers.
    pub pollers: Vec<PollerStats>,
    /// The locks of every client that was given this watchdog.
    pub locks: LockStats,
    /// One entry for each alert sink.
    pub alerts: Vec<SinkStats>,
    /// The watchdog's own figures.
    pub scanner: ScannerStats,
    /// The last hundred events, oldest first.
    pub recent: Vec<Event>,
}

/// Totals for the watches under one policy. They outlive the watches.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GroupStats {
    /// `main_thread`, `workers`, `default` or the name you gave.
    pub name: Arc<str>,
    /// Watches alive now.
    pub watches: u64,
    /// Episodes of silence past the first threshold.
    pub misses: u64,
    /// Episodes of silence past the second.
    pub stalls: u64,
    /// Watches that ended without `finish()`.
    pub deaths: u64,
}

/// How a watch stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WatchState {
    /// It has a start-up grace and has not beaten yet.
    Starting,
    /// It beats in time.
    Running,
    /// It waits, and has said so.
    Idle,
    /// Silent past the first threshold.
    Missed,
    /// Silent past the second threshold.
    Stalled,
    /// Stalled because every round ends in an error. The process itself is sound.
    Failing,
    /// It ended without `finish()`.
    Dead,
}

impl WatchState {
    /// The state as one lower-case word.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Idle => "idle",
            Self::Missed => "missed",
            Self::Stalled => "stalled",
            Self::Failing => "failing",
            Self::Dead => "dead",
        }
    }
}

/// One watch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WatchStats {
    /// Its name, which other watches may share.
    pub name: Arc<str>,
    /// Its group.
    pub group: Arc<str>,
    /// How it stands.
    pub state: WatchState,
    /// Time since the scan that saw its last beat.
    pub silent: Duration,
    /// The silence at which it stalls.
    pub limit: Duration,
    /// Its episodes of silence past the first threshold.
    pub misses: u64,
    /// Its episodes of silence past the second.
    pub stalls: u64,
}

/// The verdict for a liveness or readiness probe.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Health {
    /// Watches that are stalled or dead, up to a hundred. Failing ones are not among them.
    pub troubled: Vec<WatchStats>,
    /// Watches still in their start-up grace.
    pub starting: u64,
    /// The scanner itself did not answer within a second, so nothing is known.
    pub scanner_silent: bool,
}

impl Health {
    /// Nothing is stalled or dead.
    pub fn is_live(&self) -> bool {
        self.troubled.is_empty() && !self.scanner_silent
    }

    /// Live, and every watch with a start-up grace has beaten.
    pub fn is_ready(&self) -> bool {
        self.is_live() && self.starting == 0
    }
}

/// What a loop's histogram measures.
///
/// A Tokio worker's *turn* lasts from one visit to its event loop to the next, and its *stretch*
/// from waking up until it next goes to sleep for want of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LoopMeasure {
    /// A hand-written loop's time from the end of one poll to the start of the next.
    LoopDuration,
    /// How far a hand-written loop's poll outlasted its timeout. Earlier wakes give no sample.
    PollDelay,
    /// Each stretch of a worker from `build_tokio`, recorded as it ends.
    BusyStretch,
    /// For `watch_tokio`: at each scan that finds a worker has gone to sleep since the last such
    /// scan, its busy time in between divided by the number of sleeps.
    MeanBusyStretch,
    /// Each turn of a Tokio worker that spanned two scans or more, as the time from the first of
    /// them to the last. That is short of the whole turn by up to two intervals between scans.
    LongTurn,
    /// For each half second in which a Tokio worker ran: the time that its thread spent runnable
    /// without a core, divided by its context switches. Only on Linux on x86-64.
    RunQueueWait,
}

impl LoopMeasure {
    /// The name in Envoy's stat tree. The first two are Envoy's own.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::LoopDuration => "loop_duration_us",
            Self::PollDelay => "poll_delay_us",
            Self::BusyStretch => "busy_stretch_us",
            Self::MeanBusyStretch => "mean_busy_stretch_us",
            Self::LongTurn => "long_turn_us",
            Self::RunQueueWait => "run_queue_wait_us",
        }
    }
}

/// One event loop.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoopStats {
    /// The name of its watch, such as `worker_0`.
    pub name: Arc<str>,
    /// Its group.
    pub group: Arc<str>,
    /// Its histograms since it started.
    pub histograms: Vec<(LoopMeasure, Histogram)>,
}

/// The state of a poller's circuit breaker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Breaker {
    /// Rounds run as usual.
    #[default]
    Closed,
    /// Rounds are held back after too many failures.
    Open,
    /// One round is testing whether the fault has passed.
    HalfOpen,
}

/// One poller.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PollerStats {
    /// Its name.
    pub name: Arc<str>,
    /// Rounds that succeeded.
    pub successes: u64,
    /// Rounds that returned an error.
    pub errors: u64,
    /// Rounds that panicked.
    pub panics: u64,
    /// Rounds cancelled, or threads replaced, after a stall.
    pub restarts: u64,
    /// Its circuit breaker.
    pub breaker: Breaker,
    /// Whether it waits for a lock that another instance holds.
    pub standby: bool,
}

/// Locks, summed over clients.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LockStats {
    /// Held now.
    pub held: u64,
    /// Callers waiting now.
    pub waiting: u64,
    /// Acquisitions so far.
    pub acquired: u64,
    /// Acquisitions that had to wait.
    pub waited: u64,
    /// Holds lost so far.
    pub lost: u64,
    /// Up to a hundred of the locks held now.
    pub sample: Vec<HeldLock>,
}

/// A lock that this process holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HeldLock {
    /// Its name.
    pub name: Arc<str>,
    /// Time until the holder must assume that it is lost.
    pub remaining: Duration,
    /// Its fencing token.
    pub token: Option<u64>,
}

/// One alert sink.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SinkStats {
    /// Its kind, numbered where there are several. It holds no secret.
    pub name: Arc<str>,
    /// Messages delivered.
    pub sent: u64,
    /// Messages given up on or dropped.
    pub failed: u64,
}

/// The watchdog's own figures.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ScannerStats {
    /// How late the scanner woke, in microseconds. High values mean a starved host.
    pub lateness: Histogram,
    /// Times the whole process was frozen.
    pub pauses: u64,
    /// Events that a full queue turned away.
    pub dropped_events: u64,
    /// Actions and callbacks that panicked, failed or ran out of time.
    pub failed_actions: u64,
}
