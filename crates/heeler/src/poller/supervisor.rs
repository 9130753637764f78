//! The logic of a poller, whatever runs its rounds.
//!
//! A poller's life is a series of shifts. With a lock, each has its own hold. A shift that ends in
//! a stall abandons its watch, so the incident stays open until a later shift makes progress.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::cadence::Cadence;
use super::round::{Job, Outcome, Round, Runner, Whereabouts};
use super::status::{Lookout, Status};
use super::{OnStall, Poller};
use crate::stats::{Breaker, Source};
use crate::text::truncate;
use crate::watch::{MAX_NAME_BYTES, lock};
use crate::{Error, Event, EventKind, Result, TaskWatch, Watchdog};

/// Rounds that were given up on and still have not ended. Each may hold a thread.
const MAX_LEFT_BEHIND: usize = 16;
/// How often a leader looks at its hold. Rounds do not depend on this: they ask the hold itself.
const HOLD_CHECK: Duration = Duration::from_millis(100);
const RETRY_SUFFIX: &str = " (retry)";

pub(super) enum Signal {
    Done(u64, Outcome),
    /// One of the poller's watches has stalled, and its stack has been taken.
    Stalled,
    Stop,
}

/// Asks a poller to stop.
#[derive(Debug)]
pub(super) struct Stopper {
    signals: Sender<Signal>,
    #[cfg(feature = "lock")]
    cancel: crate::lock::Cancel,
}

impl Stopper {
    pub fn stop(&self) {
        let _ = self.signals.send(Signal::Stop);
        #[cfg(feature = "lock")]
        self.cancel.cancel();
    }
}

/// Why a shift ends.
pub(super) enum ShiftEnd {
    Stopped,
    /// Another shift follows.
    Over,
    /// The poller cannot go on.
    Fault(Error),
}

struct Flight {
    stop: Arc<AtomicBool>,
    /// Watches a retry, since the shift's watch may be stalled from the failures already.
    retry_watch: Option<TaskWatch>,
}

pub(super) struct Supervisor {
    pub settings: Poller,
    pub dog: Watchdog,
    pub status: Arc<Status>,
    pub cadence: Cadence,
    #[cfg(feature = "lock")]
    pub leader: super::leader::Leader,
    runner: Box<dyn Runner>,
    signals: (Sender<Signal>, Receiver<Signal>),
    whereabouts: Whereabouts,
    rounds: u64,
    flight: Option<Flight>,
    left_behind: usize,
    failing_since: Option<Instant>,
    stop_by: Option<Instant>,
}

impl Supervisor {
    /// Starts supervising, and calls `ended` when the poller has stopped.
    pub fn spawn(
        settings: Poller,
        dog: &Watchdog,
        runner: impl Runner + 'static,
        ended: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<Stopper> {
        let attempt = format!("cannot start the poller {:?}", settings.name);
        settings.check().map_err(|error| error.context(&attempt))?;
        let (dog, (started, outcome)) = (dog.detached(), mpsc::sync_channel(1));
        // Made on its own thread, because a blocking guard stays on the thread that took it.
        let supervise = move || {
            let mut supervisor = Self::new(settings, dog, Box::new(runner));
            match supervisor.new_watch() {
                Ok(watch) => {
                    let _ = started.send(Ok(supervisor.stopper()));
                    ended(supervisor.run(watch));
                    supervisor.outlast_round();
                }
                Err(error) => drop(started.send(Err(error))),
            }
        };
        let thread = std::thread::Builder::new().name("heeler-poller".into()).spawn(supervise);
        thread.map_err(|error| Error::new(error).context(attempt))?;
        outcome.recv().map_err(Error::new)?
    }

    fn new(settings: Poller, dog: Watchdog, runner: Box<dyn Runner>) -> Self {
        let status = Arc::new(Status::new(settings.name.clone()));
        dog.add_source(Arc::downgrade(&status) as Weak<dyn Source>);
        Self {
            cadence: Cadence::new(settings.period, settings.breaker, Instant::now()),
            settings,
            dog,
            status,
            #[cfg(feature = "lock")]
            leader: Default::default(),
            runner,
            signals: mpsc::channel(),
            whereabouts: Whereabouts::default(),
            rounds: 0,
            flight: None,
            left_behind: 0,
            failing_since: None,
            stop_by: None,
        }
    }

    fn stopper(&self) -> Stopper {
        Stopper {
            signals: self.signals.0.clone(),
            #[cfg(feature = "lock")]
            cancel: self.leader.cancel.clone(),
        }
    }

    fn run(&mut self, mut watch: TaskWatch) -> Result<()> {
        loop {
            let Break(end) = self.shift(&watch);
            let stalled = watch.as_ref().is_stalled();
            // Ending the watch also ends the renewal of its lock.
            match &end {
                // Only the lock is gone. A fresh watch would forgive the silence so far.
                ShiftEnd::Over if !stalled && self.flight.is_none() => {
                    self.status.fail_unless_failing("the lock was lost");
                    self.step_down();
                    continue;
                }
                ShiftEnd::Over => watch.abandon(),
                ShiftEnd::Stopped => watch.finish(),
                // Left unfinished, so that liveness probes fail.
                ShiftEnd::Fault(error) => {
                    self.status.fault.get_or_init(|| error.clone());
                    drop(watch);
                }
            }
            self.dismiss_round();
            // Whoever waits for the poller to end is not kept waiting for a stuck round.
            while matches!(end, ShiftEnd::Over) && self.stop_by.is_none() && self.may_be_writing() {
                self.wait_for_round();
            }
            if !self.may_be_writing() {
                self.outlast_round();
            }
            match end {
                ShiftEnd::Stopped => return Ok(()),
                ShiftEnd::Fault(error) => {
                    self.dog.flush_before_exit();
                    return Err(Error::new(format_args!(
                        "the poller {:?} {error}",
                        self.settings.name
                    )));
                }
                ShiftEnd::Over => {}
            }
            #[cfg(feature = "lock")]
            self.give_way(stalled);
            (self.whereabouts, self.failing_since) = (Whereabouts::default(), None);
            watch = self.new_watch()?;
        }
    }

    fn shift(&mut self, watch: &TaskWatch) -> ControlFlow<ShiftEnd, std::convert::Infallible> {
        #[cfg(feature = "lock")]
        self.take_lead(watch)?;
        // The watch may stall before the probe is due, and could then not show that it hangs.
        if self.cadence.breaker(false) == Breaker::Open {
            self.status
                .fail_unless_failing("earlier rounds hung or failed, and opened the breaker");
        }
        loop {
            let now = Instant::now();
            if self.stop_by.is_some_and(|limit| self.flight.is_none() || now >= limit) {
                return Break(ShiftEnd::Stopped);
            }
            if self.flight.is_none() {
                if self.must_step_down(watch) {
                    return Break(ShiftEnd::Over);
                }
                if now >= self.cadence.poll_timeout() {
                    self.start_round(watch);
                }
            }
            lock(&self.status.stats).breaker = self.cadence.breaker(self.flight.is_some());
            let idle_until = self.flight.is_none().then(|| self.cadence.poll_timeout());
            let hold_check = self.is_leading().then(|| now + HOLD_CHECK);
            match self
                .next_signal([idle_until, hold_check, self.stop_by].into_iter().flatten().min())
            {
                Some(Signal::Done(_, outcome)) => self.end_round(outcome, watch)?,
                Some(Signal::Stalled) => self.handle_stall(watch)?,
                Some(Signal::Stop) | None => {}
            }
        }
    }

    /// Waits for a signal. It takes note of a stop, and of the end of a round left behind.
    fn next_signal(&mut self, until: Option<Instant>) -> Option<Signal> {
        let limit =
            until.map_or(Duration::MAX, |until| until.saturating_duration_since(Instant::now()));
        let signal = self.signals.1.recv_timeout(limit).ok()?;
        match signal {
            Signal::Done(number, _) if self.flight.is_none() || number != self.rounds => {
                self.left_behind = self.left_behind.saturating_sub(1);
                return None;
            }
            Signal::Stop => {
                self.stop_by.get_or_insert(Instant::now() + self.settings.stop_timeout);
                self.flight.iter().for_each(|flight| flight.stop.store(true, Relaxed));
            }
            _ => {}
        }
        Some(signal)
    }

    /// Sleeps between shifts or tries for the lock, unless the poller is asked to stop.
    #[cfg(feature = "lock")]
    pub fn rest(&mut self, length: Duration) -> ControlFlow<ShiftEnd> {
        let until = Instant::now() + length;
        while self.stop_by.is_none() {
            self.next_signal(Some(until));
            if self.stop_by.is_none() && Instant::now() >= until {
                return Continue(());
            }
        }
        Break(ShiftEnd::Stopped)
    }

    fn start_round(&mut self, watch: &TaskWatch) {
        // Beats part-way through rounds that keep failing must not hide the failure for ever.
        let muted = self.failing_since.is_some_and(|since| since.elapsed() >= self.settings.grace);
        let stem = truncate(&self.settings.name, MAX_NAME_BYTES - RETRY_SUFFIX.len());
        let name = self.status.is_failing().then(|| stem.to_owned() + RETRY_SUFFIX);
        let retry_watch = name.and_then(|name| self.watch_as(&name, None).ok());
        let watches = [(!muted).then_some(watch), retry_watch.as_ref()];
        let round = Round {
            watches: watches.into_iter().flatten().map(|watch| watch.as_ref().clone()).collect(),
            stop: Arc::default(),
            #[cfg(feature = "lock")]
            hold: self.leader.hold(),
        };
        self.rounds += 1;
        self.flight = Some(Flight { stop: round.stop.clone(), retry_watch });
        self.runner.start(Job {
            round,
            whereabouts: self.whereabouts.clone(),
            outcome: Outcome::Dropped,
            number: self.rounds,
            signals: self.signals.0.clone(),
        });
    }

    fn end_round(&mut self, outcome: Outcome, watch: &TaskWatch) -> ControlFlow<ShiftEnd> {
        self.land();
        let (now, mut stats) = (Instant::now(), lock(&self.status.stats));
        let error = match outcome {
            Outcome::Success => {
                stats.successes += 1;
                watch.as_ref().beat_at(self.settings.place);
                self.status.clear_failures();
                self.failing_since = None;
                self.cadence.handle_success(now);
                return Continue(());
            }
            Outcome::Error(error) => {
                stats.errors += 1;
                error
            }
            Outcome::Panic(message) => {
                stats.panics += 1;
                format!("panicked: {message}")
            }
            Outcome::Dropped => {
                return Break(ShiftEnd::Fault(Error::new("has no thread or runtime to run on")));
            }
        };
        self.status.fail(error);
        self.failing_since.get_or_insert(now);
        self.cadence.handle_failure(now);
        Continue(())
    }

    fn handle_stall(&mut self, watch: &TaskWatch) -> ControlFlow<ShiftEnd> {
        let Some(flight) = &self.flight else { return Continue(()) };
        let hung = flight.retry_watch.as_ref().unwrap_or(watch).as_ref();
        match self.settings.on_stall {
            _ if !hung.is_stalled() => {}
            OnStall::Report => {}
            OnStall::Abort => hung.condemn(),
            OnStall::Restart => {
                let fault = if self.left_behind >= MAX_LEFT_BEHIND {
                    format!("has left {MAX_LEFT_BEHIND} stuck rounds behind")
                } else if !self.settings.budget.try_spend(Instant::now()) {
                    format!("has spent its budget of {}", self.settings.budget)
                } else {
                    lock(&self.status.stats).restarts += 1;
                    self.emit(EventKind::Restarting, "gives up on its stuck round");
                    self.cadence.handle_failure(Instant::now());
                    return Break(ShiftEnd::Over);
                };
                if !self.settings.abort_on_give_up {
                    return Break(ShiftEnd::Fault(Error::new(fault)));
                }
                self.emit(EventKind::GaveUp, fault);
                // A kill passes on no event that is still queued.
                self.dog.flush_before_exit();
                hung.condemn();
            }
        }
        Continue(())
    }

    /// Tells the round under way to stop, and gives it a moment to do so.
    fn dismiss_round(&mut self) {
        let Some(flight) = &self.flight else { return };
        flight.stop.store(true, Relaxed);
        self.runner.abandon();
        self.wait_for_round();
    }

    fn wait_for_round(&mut self) {
        if let Some(Signal::Done(..)) = self.next_signal(Some(Instant::now() + HOLD_CHECK)) {
            self.land();
        }
    }

    /// Whether a dismissed round may have only just found the lock held.
    fn may_be_writing(&self) -> bool {
        self.flight.is_some() && self.is_leading()
    }

    /// Keeps the lock until a dismissed round has really ended or the lease has.
    fn outlast_round(&mut self) {
        while self.may_be_writing() {
            self.wait_for_round();
        }
        self.left_behind += usize::from(self.flight.is_some());
        self.land();
        self.step_down();
    }

    fn land(&mut self) {
        if let Some(Flight { retry_watch: Some(watch), .. }) = self.flight.take() {
            watch.finish();
        }
    }

    fn new_watch(&self) -> Result<TaskWatch> {
        self.watch_as(&self.settings.name, Some(self.status.clone()))
    }

    fn watch_as(&self, name: &str, status: Option<Arc<Status>>) -> Result<TaskWatch> {
        let (whereabouts, signals) = (self.whereabouts.clone(), self.signals.0.clone());
        let lookout = Arc::new(Lookout { whereabouts, signals, status });
        self.dog.watch_builder(name).grace(self.settings.grace).subject(lookout)
    }

    pub fn emit(&self, kind: EventKind, detail: impl std::fmt::Display) {
        self.dog.emit(Event::new(kind, &self.settings.name).with_detail(detail));
    }
}

#[cfg(not(feature = "lock"))]
impl Supervisor {
    fn is_leading(&self) -> bool {
        false
    }

    fn must_step_down(&self, _: &TaskWatch) -> bool {
        false
    }

    fn step_down(&mut self) {}
}
