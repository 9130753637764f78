//! `--lock` and `--once-per`: waiting for our turn, and tying the job's life to the lease.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use heeler::lock::blocking::{Lock, Locks};
use heeler::lock::{self, ErrorKind, Hold, Loss};
use heeler::{Event, EventKind, Secret, Watchdog, format_duration};
use rustix::process::Signal;

use super::args::{Args, Restart};
use super::ending::{self, Ending};
use super::guard::{Deadline, Guard, Order};
use super::inbox::{Message, Postbox, spawn};
use super::station::Station;
use super::sys::uptime;
use super::timing::Timing;

/// How long a host whose job failed lets the others go first.
const HEAD_START: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// A store that has never answered is more likely a wrong URL than an outage.
const FIRST_CONTACT_TIME: Duration = Duration::from_secs(3);
/// After a signal, a release that is slower than this is left to the lease.
const HURRIED_RELEASE_TIME: Duration = Duration::from_millis(700);
const MARK_ATTEMPTS: usize = 8;

/// The way to the lock.
pub struct Turnstile {
    errand: Errand,
    /// Whether to wait for a store that does not answer, rather than give up.
    is_patient: bool,
    /// After a loss, the lock itself reports that it was taken again.
    was_lost: bool,
}

pub enum Claim {
    Held(Lease),
    Denied(Ending),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Parting {
    Succeeded,
    Failed,
    Interrupted,
}

/// The lock, while we hold it. Dropping this does not release it: the job may not be gone.
pub struct Lease {
    hold: Hold,
    timing: Timing,
    parting: Sender<Parting>,
    parted: Receiver<()>,
}

/// What the lock's thread has to say before the job can run.
enum Progress {
    Standby,
    Held(Hold),
    Skipped(Duration),
    Failed(lock::Error),
}

impl Turnstile {
    /// Checks the settings. It does not contact the store.
    pub fn new(name: &str, store: &Secret, args: &Args, station: &Station) -> anyhow::Result<Self> {
        let builder = lock::Locks::builder(store.expose()).watchdog(&station.dog);
        let locks = builder.build().context("--store")?.blocking();
        let lock = locks.lock(name).lease(station.plan.timing.lease).fenced().wait_out_failover();
        lock.validate().context("--lock")?;
        let errand = Errand {
            locks,
            lock,
            wait: args.wait.or(args.once_per.map(|_| Duration::ZERO)),
            once_per: args.once_per,
            dog: station.dog.clone(),
            job: station.plan.name.clone(),
        };
        Ok(Self { errand, is_patient: args.restart != Restart::No, was_lost: false })
    }

    /// Waits for the lock, or for a signal that asks us to end.
    pub fn enter(&mut self, station: &mut Station) -> anyhow::Result<Claim> {
        let (teller, progress) = mpsc::channel();
        let (parting, asked_to_part) = mpsc::channel();
        let (errand, is_patient) = (self.errand.clone(), self.is_patient);
        let postbox = station.inbox.postbox().clone();
        // A hold belongs to the thread that took it.
        let parted = station.inbox.in_background(move || {
            errand.run(is_patient, &asked_to_part, &|news| {
                let _ = teller.send(news);
                postbox.post(Message::Wake);
            });
        })?;

        let name = self.errand.lock.name();
        loop {
            let ending = match station.wait_for(None, || progress.try_recv().ok()) {
                None => Ending::by_signal(station.shutdown.unwrap_or(Signal::TERM)),
                Some(Progress::Standby) => {
                    station.emit(EventKind::Standby, format_args!("waits for the lock {name:?}"));
                    station.tell_ready();
                    continue;
                }
                Some(Progress::Held(hold)) => {
                    let fence = hold.token().unwrap_or_default();
                    let detail = format_args!("holds the lock {name:?} with fence {fence}");
                    if !self.was_lost {
                        station.emit(EventKind::LockAcquired, detail);
                    }
                    let timing = station.plan.timing;
                    return Ok(Claim::Held(Lease { hold, timing, parting, parted }));
                }
                Some(Progress::Skipped(left)) => {
                    let left = format_duration(left);
                    let detail = format_args!("has already succeeded, and may run again in {left}");
                    station.emit(EventKind::Skipped, detail);
                    station.tell_ready();
                    Ending::quiet(0)
                }
                Some(Progress::Failed(error)) => {
                    let (kind, status) = match error.kind() {
                        ErrorKind::Busy => (EventKind::Warning, ending::LOCK_BUSY),
                        _ if error.is_transient() => (EventKind::Failed, ending::STORE_UNREACHABLE),
                        _ => (EventKind::Failed, ending::OWN_ERROR),
                    };
                    let event = station.event(kind, format_args!("did not run: {error}"));
                    Ending::imposed(status, station.announce(event))
                }
            };
            return Ok(Claim::Denied(ending));
        }
    }

    pub fn leave(&mut self, lease: Lease, parting: Parting, station: &mut Station) {
        let _ = lease.parting.send(parting);
        let is_done = || lease.parted.try_recv().ok();
        if station.shutdown.is_some() || station.wait_for(None, is_done).is_none() {
            station.wait_for(Some(Instant::now() + HURRIED_RELEASE_TIME), is_done);
        }
        self.was_lost = lease.loss() != Some(Loss::Released);
    }
}

impl Lease {
    pub fn fence(&self) -> Option<u64> {
        self.hold.token()
    }

    pub fn loss(&self) -> Option<Loss> {
        self.hold.check().err()
    }

    pub fn deadline(&self) -> Deadline {
        deadline(&self.hold, &self.timing)
    }

    /// Calls `start_job`, and from then on passes each renewal to the guard.
    pub fn keep_extending(
        &self,
        guard: &Arc<Guard>,
        postbox: &Postbox,
        start_job: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (hold, timing) = (self.hold.clone(), self.timing);
        let (guard, postbox) = (Arc::clone(guard), postbox.clone());
        let (starting, started) = mpsc::channel::<()>();
        // The thread comes first, so that nothing can fail once the job runs.
        spawn("heeler-lease", move || {
            let _ = started.recv();
            let mut seen = 0;
            while let Ok(renewals) = hold.wait_for_renewal(seen, timing.lease) {
                seen = renewals;
                guard.order(Order::Extend(deadline(&hold, &timing)));
            }
            postbox.post(Message::Wake);
        })?;
        start_job()?;
        drop(starting);
        Ok(())
    }
}

fn deadline(hold: &Hold, timing: &Timing) -> Deadline {
    // The clock is read first, so that a freeze between the two reads errs on the early side.
    let now = uptime();
    timing.deadline(now + hold.time_left())
}

/// One turn with the lock, on a thread that may block.
#[derive(Clone)]
struct Errand {
    locks: Locks,
    lock: Lock,
    wait: Option<Duration>,
    once_per: Option<Duration>,
    dog: Watchdog,
    job: String,
}

enum Turn {
    Ours { guard: lock::blocking::Guard, began: SystemTime },
    Skipped(Duration),
}

impl Errand {
    fn run(&self, is_patient: bool, parting: &Receiver<Parting>, tell: &dyn Fn(Progress)) {
        let (guard, began) = match self.wait_for_turn(is_patient, tell) {
            Ok(Turn::Ours { guard, began }) => (guard, began),
            Ok(Turn::Skipped(left)) => return tell(Progress::Skipped(left)),
            Err(error) => return tell(Progress::Failed(error)),
        };
        tell(Progress::Held(guard.hold()));
        let Ok(parting) = parting.recv() else { return std::mem::forget(guard) };
        if let (Parting::Succeeded, Some(period)) = (parting, self.once_per) {
            // A tenth short, so that the next period's run is not skipped for starting early.
            self.write_mark(began + period.mul_f64(0.9));
        }
        let released = match parting {
            Parting::Failed => guard.release_and_yield(HEAD_START),
            _ => guard.release(),
        };
        match released {
            Ok(()) => {
                let detail = format!("released the lock {:?}", self.lock.name());
                self.emit(EventKind::LockReleased, detail);
            }
            Err(error) if error.kind() == ErrorKind::Lost => {}
            Err(error) => {
                self.emit(EventKind::Warning, format!("leaves its lock to expire: {error}"))
            }
        }
    }

    fn wait_for_turn(&self, mut is_patient: bool, tell: &dyn Fn(Progress)) -> lock::Result<Turn> {
        let since = Instant::now();
        let (mut is_standby, mut has_warned) = (false, false);
        loop {
            let left = self.wait.map(|wait| wait.saturating_sub(since.elapsed()));
            // The first try does not wait, so that we can say that we are a standby.
            let error = match self.take_turn(if is_standby { left } else { Some(Duration::ZERO) }) {
                Ok(turn) => return Ok(turn),
                Err(error) => error,
            };
            let limit = self.wait.or((!is_patient).then_some(FIRST_CONTACT_TIME));
            match error.kind() {
                ErrorKind::Busy if self.wait.is_none_or(|wait| since.elapsed() < wait) => {
                    is_patient = true;
                }
                _ if error.is_transient() && limit.is_none_or(|limit| since.elapsed() < limit) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        self.emit(EventKind::Warning, format!("keeps trying: {error}"));
                    }
                    thread::sleep(RETRY_DELAY);
                    if !is_patient && self.wait.is_none() {
                        continue;
                    }
                }
                _ => return Err(error),
            }
            if !std::mem::replace(&mut is_standby, true) {
                tell(Progress::Standby);
            }
        }
    }

    fn take_turn(&self, wait: Option<Duration>) -> lock::Result<Turn> {
        // Looking first keeps hosts that would all skip from finding the lock busy.
        if let (_, Some(left)) = self.read_mark()? {
            return Ok(Turn::Skipped(left));
        }
        let lock = wait.map_or_else(|| self.lock.clone(), |wait| self.lock.clone().wait(wait));
        let guard = lock.acquire()?;
        Ok(match self.read_mark()? {
            (_, Some(left)) => Turn::Skipped(left),
            (began, None) => Turn::Ours { guard, began },
        })
    }

    /// The store's time, and how much longer an earlier success counts.
    fn read_mark(&self) -> lock::Result<(SystemTime, Option<Duration>)> {
        if self.once_per.is_none() {
            return Ok((SystemTime::now(), None));
        }
        let mark = self.locks.read_mark(self.lock.name())?;
        Ok((mark.now, mark.ends.map(|ends| ends.duration_since(mark.now).unwrap_or_default())))
    }

    fn write_mark(&self, ends: SystemTime) {
        for attempt in 1..=MARK_ATTEMPTS {
            match self.locks.write_mark(self.lock.name(), ends) {
                Ok(()) => return,
                Err(error) if error.is_transient() && attempt < MARK_ATTEMPTS => {
                    thread::sleep(RETRY_DELAY);
                }
                Err(error) => {
                    let detail = format!(
                        "may run again in this period, as its success could not be recorded: {error}"
                    );
                    return self.emit(EventKind::Warning, detail);
                }
            }
        }
    }

    fn emit(&self, kind: EventKind, detail: String) {
        self.dog.emit(Event::new(kind, &self.job).with_detail(detail));
    }
}
