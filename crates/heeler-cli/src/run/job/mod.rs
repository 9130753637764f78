//! One run of the job, from its start until the last process of its tree is gone.

mod launch;
mod overtime;

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use heeler::{Event, EventKind, format_duration};
use rustix::process::Signal;

use self::launch::{Launched, launch};
use self::overtime::Overtime;
use super::beats::{Listener, Pulse, Source};
use super::ending::{self, Ending};
use super::evidence::Witness;
use super::guard::{Guard, Order, Report};
use super::inbox::Message;
use super::lock::Lease;
use super::station::Station;
use super::sys::Received;

/// A restarted job has recovered once it has run this long, where no beat can say so sooner.
const RECOVERY_TIME: Duration = Duration::from_secs(10);
/// For the job's last words to reach the tail.
const CATCH_UP_TIME: Duration = Duration::from_millis(200);

/// What came of a run.
pub struct Outcome {
    pub ending: Ending,
    pub tree: Tree,
    /// From its first beat, or from its start if it has no beats, to its last sign of life.
    pub worked_for: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tree {
    Gone,
    /// We were told to end while some of it could not be killed.
    Undying,
    /// Its guard was killed.
    Unguarded,
}

pub struct Run<'a> {
    station: &'a mut Station,
    lease: Option<&'a Lease>,
    guard: Arc<Guard>,
    pulse: Pulse,
    listener: Option<Listener>,
    started: Instant,
    exit: Option<ExitStatus>,
    /// Why we ended the run, if we did. The first reason stands.
    imposed: Option<Ending>,
    /// The watchdog has condemned the job, and its report is on the way.
    awaits_stall: bool,
    has_stalled: bool,
    has_survivors: bool,
    /// A signal that we passed on, and that asks a job to end if it has no other use for it.
    hangup: Option<Signal>,
    overtime: Overtime,
    kill_at: Option<Instant>,
    recovered_at: Option<Instant>,
}

impl<'a> Run<'a> {
    /// After an error, the job has not been started.
    pub fn start(station: &'a mut Station, lease: Option<&'a Lease>) -> anyhow::Result<Self> {
        let Launched { guard, pulse, listener } = launch(station, lease)?;
        let started = Instant::now();
        Ok(Self {
            overtime: Overtime::after(station.plan.max_runtime),
            recovered_at: station.incidents.has_failure().then_some(started + RECOVERY_TIME),
            station,
            lease,
            guard,
            pulse,
            listener,
            started,
            exit: None,
            imposed: None,
            awaits_stall: false,
            has_stalled: false,
            has_survivors: false,
            hangup: None,
            kill_at: None,
        })
    }

    pub fn supervise(mut self) -> Outcome {
        let mut tree = None;
        let tree = loop {
            match self.station.receive(self.next_timeout()) {
                Some(Message::Guard(Some(Report::Gone))) => tree = Some(Tree::Gone),
                Some(Message::Guard(Some(report))) => self.handle_report(report),
                Some(Message::Guard(None)) => {
                    self.fail(ending::OWN_ERROR, "was killed, because its guard process died");
                    break Tree::Unguarded;
                }
                Some(Message::Stall(event)) => self.handle_stall(event),
                Some(Message::Signal(received)) => self.handle_signal(received),
                _ => {}
            }
            if self.pulse.first_beat().is_some() {
                self.station.tell_ready();
            }
            self.check_lease();
            self.handle_timeouts();
            let awaits_evidence = self.awaits_stall || self.overtime.is_diagnosing();
            match tree {
                Some(tree) if !awaits_evidence => break tree,
                None if self.has_survivors && self.station.shutdown.is_some() => {
                    break Tree::Undying;
                }
                _ => {}
            }
        };
        self.conclude(tree)
    }

    fn handle_report(&mut self, report: Report) {
        match report {
            Report::Started { pid } => {
                self.station.emit(EventKind::Started, format_args!("runs as pid {pid}"));
                // A program that speaks sd_notify says for itself when it is ready.
                if !matches!(self.station.plan.beats, Some((Source::Notify, _))) {
                    self.station.tell_ready();
                }
            }
            Report::CannotStart { errno } => {
                let error = io::Error::from_raw_os_error(errno);
                let (status, detail) = ending::failed_start(&self.station.plan.command[0], &error);
                self.fail(status, &detail);
            }
            Report::Expired => {
                self.fail(ending::LOCK_LOST, "is being stopped: its lock was not renewed in time");
            }
            Report::Exited { status } => {
                let exit = ExitStatus::from_raw(status);
                self.exit = Some(exit);
                self.recovered_at = None;
                self.overtime.handle_job_exit();
                // Looking at a stuck job can wake it. That it then ends does not undo the stall.
                self.awaits_stall = self.pulse.is_condemned() && self.pulse.watch().is_some();
                if !self.awaits_stall {
                    self.end_watch(exit.success());
                }
            }
            Report::Survivors(survivors) => {
                self.has_survivors = true;
                let survivors = survivors.join(", ");
                let detail = format!("cannot be killed, and will be waited for: pid {survivors}");
                self.station.emit(EventKind::GaveUp, detail);
            }
            Report::Gone => {}
        }
    }

    fn handle_stall(&mut self, event: Event) {
        self.awaits_stall = false;
        // The report may be a late one about the run before.
        let is_ours = (self.pulse.watch().as_ref())
            .is_some_and(|watch| self.pulse.is_condemned() || watch.as_ref().is_stalled());
        if is_ours && self.station.plan.stops_on_stall {
            self.has_stalled = true;
            self.stop(Ending::imposed(ending::STALLED, event));
        }
    }

    fn handle_signal(&mut self, Received { signal, from_kernel }: Received) {
        match signal {
            Signal::HUP | Signal::QUIT => self.hangup = Some(signal),
            Signal::WINCH => self.station.output.follow_window_size(),
            _ => {}
        }
        let is_final = matches!(signal, Signal::TERM | Signal::INT);
        if is_final {
            self.station.begin_shutdown(signal);
        }
        if signal == Signal::TERM {
            // A job that is winding down owes no beats, and has its own limit instead.
            self.end_watch(false);
            self.awaits_stall = false;
            self.kill_at.get_or_insert(Instant::now() + self.station.plan.shutdown_time);
        }
        // The terminal signals our whole process group, so the job has had this one already.
        if from_kernel && matches!(signal, Signal::INT | Signal::QUIT | Signal::WINCH) {
            return;
        }
        let order = if is_final { Order::SignalTree } else { Order::SignalJob };
        self.guard.order(order(signal.as_raw()));
    }

    fn check_lease(&mut self) {
        let loss = self.lease.and_then(Lease::loss);
        if let Some(loss) = loss.filter(|_| self.imposed.is_none() && self.exit.is_none()) {
            // The lock has reported this itself.
            let verdict = self.station.event(EventKind::LockLost, loss);
            self.stop(Ending::imposed(ending::LOCK_LOST, verdict));
        }
    }

    fn next_timeout(&self) -> Option<Instant> {
        [self.overtime.next_timeout(), self.kill_at, self.recovered_at].into_iter().flatten().min()
    }

    fn handle_timeouts(&mut self) {
        let now = Instant::now();
        if self.kill_at.take_if(|at| *at <= now).is_some() {
            let limit = format_duration(self.station.plan.shutdown_time);
            let detail = format_args!("is being killed: it has not ended {limit} after SIGTERM");
            self.station.emit(EventKind::Warning, detail);
            self.guard.order(Order::Kill);
        }
        if self.recovered_at.take_if(|at| *at <= now).is_some() {
            if self.station.plan.beats.is_some() && self.pulse.first_beat().is_none() {
                self.recovered_at = Some(now + RECOVERY_TIME);
            } else if self.station.incidents.needs_own_recovery() {
                self.station.emit(EventKind::Recovered, "runs again");
            }
        }
        if self.overtime.is_due(now) {
            self.end_watch(false);
            let witness = Witness::new(self.station, &self.guard, &self.pulse, true);
            let started = self.station.inbox.in_background(move || witness.diagnose());
            self.overtime.await_diagnosis(started, now);
        }
        if let Some(diagnosis) = self.overtime.poll_diagnosis(now) {
            let limit = format_duration(self.station.plan.max_runtime.unwrap_or_default());
            let detail = format_args!("is over its time (limit {limit})");
            let event = self.station.event(EventKind::Failed, detail).with_diagnosis(diagnosis);
            let verdict = self.station.announce(event);
            self.stop(Ending::imposed(ending::STALLED, verdict));
        }
    }

    fn fail(&mut self, status: u8, detail: &str) {
        if self.imposed.is_none() && self.exit.is_none() {
            let verdict = self.station.emit(EventKind::Failed, detail);
            self.stop(Ending::imposed(status, verdict));
        }
    }

    fn stop(&mut self, ending: Ending) {
        self.end_watch(false);
        self.guard.order(Order::Stop);
        self.imposed.get_or_insert(ending);
        (self.overtime, self.recovered_at) = (Overtime::Never, None);
    }

    fn end_watch(&mut self, has_succeeded: bool) {
        if self.pulse.watch().is_none() {
            return;
        }
        if let Some(listener) = &mut self.listener {
            listener.deafen();
        }
        match self.pulse.end() {
            Some(watch) if has_succeeded => watch.finish(),
            Some(watch) => {
                watch.abandon();
                self.station.incidents.handle_abandoned_watch();
            }
            None => {}
        }
    }

    fn conclude(mut self, tree: Tree) -> Outcome {
        self.end_watch(false);
        let worked_for = match &self.station.plan.beats {
            Some((_, limits)) => {
                let silence =
                    if self.has_stalled { limits.grace * limits.periods } else { Duration::ZERO };
                self.pulse
                    .first_beat()
                    .map_or(Duration::ZERO, |at| at.elapsed().saturating_sub(silence))
            }
            None => self.started.elapsed(),
        };
        if let Some(terminal) = &self.station.terminal {
            terminal.restore(
                self.imposed.is_some() || self.exit.is_none_or(|exit| exit.code().is_none()),
            );
        }
        let ending = self.imposed.take().unwrap_or_else(|| self.natural_ending());
        Outcome { ending, tree, worked_for }
    }

    fn natural_ending(&mut self) -> Ending {
        let exit = self.exit.unwrap_or(ExitStatus::from_raw(Signal::KILL.as_raw()));
        // Whoever sent the signal that the job died of meant to end it.
        if let Some(signal) = self.hangup.filter(|sent| exit.signal() == Some(sent.as_raw())) {
            self.station.begin_shutdown(signal);
        }
        // Ctrl-C reaches the job and us at once, and its end may be the first that we hear of it.
        let is_wanted = self.station.has_to_end();
        let (status, detail) = (ending::status_of(exit), ending::describe(exit));
        if exit.success() || is_wanted {
            self.station.emit(EventKind::Exited, detail);
            return Ending::quiet(status);
        }
        self.station.wait_for_output(Some(Instant::now() + CATCH_UP_TIME));
        let verdict = self.station.emit(EventKind::Failed, detail);
        Ending { status, verdict: Some(verdict), is_natural: true }
    }
}
