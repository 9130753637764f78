//! One turn with the lock, on a thread that may block. A hold belongs to the thread that took it.

use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use heeler::lock::blocking::{Guard, Lock, Locks};
use heeler::lock::{self, ErrorKind, Hold};

/// How long a host whose job failed lets the others go first.
const HEAD_START: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// A store that has never answered is more likely a wrong URL than an outage.
const FIRST_CONTACT_TIME: Duration = Duration::from_secs(3);
const MARK_ATTEMPTS: usize = 8;

#[derive(Clone)]
pub struct Errand {
    pub locks: Locks,
    pub lock: Lock,
    pub wait: Option<Duration>,
    pub once_per: Option<Duration>,
    /// Whether to wait for a store that has never answered, rather than give up.
    pub is_patient: bool,
}

/// What the errand has to say.
pub enum News {
    Standby,
    /// The store has begun to fail, and is being waited for.
    Outage(lock::Error),
    /// It has failed for a whole lease, so no host can be running the job.
    LongOutage(lock::Error),
    Held(Hold),
    /// An earlier success counts for this much longer.
    Skipped(Duration),
    Failed(lock::Error),
    MarkNotWritten(lock::Error),
    Released(lock::Result<()>),
}

/// Why the lock is given back.
#[derive(Clone, Copy, PartialEq)]
pub enum Parting {
    Succeeded,
    Failed,
    Interrupted,
}

enum Turn {
    Ours { guard: Guard, began: SystemTime },
    Skipped(Duration),
}

impl Errand {
    /// Without a `parting`, the lock is left to expire: the job may not be gone.
    pub fn run(&self, parting: &Receiver<Parting>, tell: &dyn Fn(News)) {
        let (guard, began) = match self.wait_for_turn(tell) {
            Ok(Turn::Ours { guard, began }) => (guard, began),
            Ok(Turn::Skipped(left)) => return tell(News::Skipped(left)),
            Err(error) => return tell(News::Failed(error)),
        };
        tell(News::Held(guard.hold()));
        let Ok(parting) = parting.recv() else { return std::mem::forget(guard) };
        if let (Parting::Succeeded, Some(period)) = (parting, self.once_per)
            // A tenth short, so that the next period's run is not skipped for starting early.
            && let Err(error) = self.write_mark(began + period.mul_f64(0.9))
        {
            tell(News::MarkNotWritten(error));
        }
        tell(News::Released(match parting {
            Parting::Failed => guard.release_and_yield(HEAD_START),
            _ => guard.release(),
        }));
    }

    fn wait_for_turn(&self, tell: &dyn Fn(News)) -> lock::Result<Turn> {
        let since = Instant::now();
        let mut is_patient = self.is_patient || self.wait.is_some();
        let mut is_standby = false;
        let mut outage: Option<Outage> = None;
        loop {
            let left = self.wait.map(|wait| wait.saturating_sub(since.elapsed()));
            // A try that does not wait comes first, so that we can say that we are a standby.
            let error = match self.take_turn(if is_standby { left } else { Some(Duration::ZERO) }) {
                Ok(turn) => return Ok(turn),
                Err(error) => error,
            };
            let limit = if is_patient { self.wait } else { Some(FIRST_CONTACT_TIME) };
            let is_within = |limit: Option<Duration>| limit.is_none_or(|it| since.elapsed() < it);
            if error.kind() == ErrorKind::Busy && is_within(self.wait) {
                if !is_standby {
                    tell(News::Standby);
                }
                (is_standby, is_patient, outage) = (true, true, None);
            } else if error.is_transient() && is_within(limit) {
                is_standby = false;
                match &mut outage {
                    _ if !is_patient => {}
                    None => {
                        outage = Some(Outage::Since(Instant::now()));
                        tell(News::Outage(error));
                    }
                    Some(Outage::Since(start)) if start.elapsed() >= self.lock.lease_time() => {
                        outage = Some(Outage::Long);
                        tell(News::LongOutage(error));
                    }
                    Some(_) => {}
                }
                thread::sleep(RETRY_DELAY);
            } else {
                return Err(error);
            }
        }
    }

    fn take_turn(&self, wait: Option<Duration>) -> lock::Result<Turn> {
        // Looking first keeps hosts that would all skip from finding the lock busy.
        if let (_, Some(left)) = self.read_mark()? {
            return Ok(Turn::Skipped(left));
        }
        let guard = wait.into_iter().fold(self.lock.clone(), Lock::wait).acquire()?;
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

    fn write_mark(&self, ends: SystemTime) -> lock::Result<()> {
        let write = || self.locks.write_mark(self.lock.name(), ends);
        for _ in 1..MARK_ATTEMPTS {
            match write() {
                Err(error) if error.is_transient() => thread::sleep(RETRY_DELAY),
                outcome => return outcome,
            }
        }
        write()
    }
}

enum Outage {
    Since(Instant),
    Long,
}
