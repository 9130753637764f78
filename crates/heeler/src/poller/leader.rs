//! A poller's dealings with its lock.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};

use super::supervisor::{ShiftEnd, Supervisor};
use crate::lock::blocking::Guard;
use crate::lock::{Cancel, ErrorKind, Hold};
use crate::restart::Backoff;
use crate::watch::lock;
use crate::{Event, EventKind, TaskWatch};

/// After a stall, a standby that is waiting gets this long to take the lock first.
const HEAD_START: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Leader {
    pub cancel: Cancel,
    guard: Option<Guard>,
    /// An alert about the loss may be open, under the lock's name.
    was_lost: bool,
}

impl Leader {
    pub fn hold(&self) -> Option<Hold> {
        self.guard.as_ref().map(Guard::hold)
    }
}

impl Supervisor {
    /// Waits for the lock. Waiting for another holder is idle. Failing to reach the store is not:
    /// it may be that nobody is doing the work.
    pub fn take_lead(&mut self, watch: &TaskWatch) -> ControlFlow<ShiftEnd> {
        let Some(wanted) = self.settings.lock.clone() else { return Continue(()) };
        let wanted = wanted.fenced().bound_to(watch).wait_out_failover().wait(Duration::MAX);
        let wanted = wanted.cancel_on(&self.leader.cancel).blocking();
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
        loop {
            self.rest(Duration::ZERO)?;
            // Until the store answers, a silence is its fault and not a hang.
            let (was_sound, asked) = (!self.status.is_failing(), Instant::now());
            self.status.fail_unless_failing("the store is slow to grant the lock");
            let attempt = wanted.try_acquire().transpose().unwrap_or_else(|| {
                let name = wanted.name();
                let subject = if self.leader.was_lost { name } else { &self.settings.name };
                let event = Event::new(EventKind::Standby, subject);
                self.dog.emit(event.with_detail(format_args!("waits for the lock {name:?}")));
                self.status.clear_failures();
                let _idle = watch.idle();
                lock(&self.status.stats).standby = true;
                let acquired = wanted.acquire();
                lock(&self.status.stats).standby = false;
                acquired
            });
            // After a slow grant the failure stands, which gives the first round a watch of its own.
            if was_sound && (attempt.is_err() || asked.elapsed() < self.settings.grace / 10) {
                self.status.clear_failures();
            }
            match attempt {
                Ok(guard) => {
                    self.leader.guard = Some(guard);
                    self.emit(EventKind::LockAcquired, "leads");
                    return Continue(());
                }
                Err(error) if error.kind() == ErrorKind::Cancelled => {
                    return Break(ShiftEnd::Stopped);
                }
                Err(error) => {
                    // The stall may be hours away, and a wrong password will not mend itself.
                    if !self.status.is_failing() {
                        self.emit(EventKind::Warning, format_args!("will retry: {error}"));
                    }
                    self.status.fail(error.to_string());
                }
            }
            self.rest(backoff.next_delay())?;
        }
    }

    pub fn is_leading(&self) -> bool {
        self.leader.guard.as_ref().is_some_and(|guard| guard.check().is_ok())
    }

    /// Whether the lock is lost, or the loop has failed for so long that another should try.
    pub fn must_step_down(&self, watch: &TaskWatch) -> bool {
        self.leader.guard.is_some() && (!self.is_leading() || watch.as_ref().is_stalled())
    }

    pub fn step_down(&mut self) {
        let Some(guard) = self.leader.guard.take() else { return };
        let released = guard.release();
        self.leader.was_lost =
            released.as_ref().is_err_and(|error| error.kind() == ErrorKind::Lost);
        match released {
            Ok(()) => self.emit(EventKind::LockReleased, "no longer leads"),
            Err(error) => self.emit(EventKind::Warning, format_args!("no longer leads: {error}")),
        }
    }

    pub fn give_way(&mut self, stalled: bool) {
        if stalled && self.settings.lock.is_some() {
            // A stop is noted, and ends the next shift at once.
            let _ = self.rest(HEAD_START);
        }
    }
}
