//! One run of the job, from its start until the last process of its tree is gone.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use heeler::{Cause, Diagnosis, Event, EventKind, Evidence, format_duration};
use rustix::process::Signal;
use rustix::stdio::stdin;

use super::beats::{Limits, Listener, Pulse, Source};
use super::ending::{self, Ending};
use super::evidence::{self, Witness};
use super::guard::{Guard, Order, Report, Terms};
use super::inbox::{Message, spawn};
use super::lease::Lease;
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
    pub has_stalled: bool,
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
    last_forwarded: Option<Signal>,
    overtime: Overtime,
    kill_at: Option<Instant>,
    recovered_at: Option<Instant>,
}

enum Overtime {
    Never,
    At(Instant),
    Diagnosing { until: Instant, result: Receiver<Diagnosis> },
}

impl<'a> Run<'a> {
    /// After an error, the job has not been started.
    pub fn start(station: &'a mut Station, lease: Option<&'a Lease>) -> anyhow::Result<Self> {
        let plan = &station.plan;
        let pulse = Pulse::default();
        let mut environment = plan.environment.clone();
        if let Some(fence) = lease.and_then(Lease::fence) {
            environment.set("HEELER_FENCE", fence.to_string());
        }
        let beats = plan.beats.as_ref();
        let prepared =
            beats.map(|(source, limits)| source.prepare(*limits, &pulse, &mut environment));
        let prepared = prepared.transpose()?;
        let [stdout, stderr] = station.output.begin_run(&pulse, &mut environment);

        let guard = Arc::new(Guard::spawn(&plan.command, &environment)?);
        let (reporter, postbox) = (Arc::clone(&guard), station.inbox.postbox().clone());
        spawn("heeler-reports", move || {
            loop {
                let report = reporter.next_report();
                let is_last = matches!(report, None | Some(Report::Gone));
                postbox.post(Message::Guard(report));
                if is_last {
                    break;
                }
            }
        })?;
        let mut listener = None;
        if let Some((prepared, (_, limits))) = prepared.zip(beats) {
            watch(station, limits, witness(station, &guard, &pulse, plan.stops_on_stall))?;
            listener = prepared.listen(pulse.clone(), &guard, station.inbox.postbox())?;
        }
        let terms = Terms {
            kill_after: plan.timing.kill_after,
            deadline: lease.map(Lease::deadline),
            share_group: station.terminal.is_some(),
        };
        let begin = || guard.start(terms, [stdin(), stdout, stderr]);
        match lease {
            Some(lease) => lease.keep_extending(&guard, station.inbox.postbox(), begin)?,
            None => begin()?,
        }

        let started = Instant::now();
        Ok(Self {
            overtime: plan
                .max_runtime
                .map_or(Overtime::Never, |limit| Overtime::At(started + limit)),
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
            last_forwarded: None,
            kill_at: None,
            recovered_at: None,
        })
    }

    /// `needs_recovery` says that an earlier failure is open which no first beat will close.
    pub fn supervise(mut self, needs_recovery: &mut bool) -> Outcome {
        self.recovered_at = needs_recovery.then(|| self.started + RECOVERY_TIME);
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
            self.handle_timeouts(needs_recovery);
            let awaits_evidence =
                self.awaits_stall || matches!(self.overtime, Overtime::Diagnosing { .. });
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
                if let Overtime::At(_) = self.overtime {
                    self.overtime = Overtime::Never;
                }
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
        self.has_stalled = true;
        if self.station.plan.stops_on_stall && self.pulse.watch().is_some() {
            self.stop(Ending::imposed(ending::STALLED, event));
        }
    }

    fn handle_signal(&mut self, Received { signal, from_kernel }: Received) {
        self.last_forwarded = Some(signal);
        if signal == Signal::WINCH {
            self.station.output.follow_window_size();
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
        let overtime = match self.overtime {
            Overtime::Never => None,
            Overtime::At(until) | Overtime::Diagnosing { until, .. } => Some(until),
        };
        [overtime, self.kill_at, self.recovered_at].into_iter().flatten().min()
    }

    fn handle_timeouts(&mut self, needs_recovery: &mut bool) {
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
            } else {
                *needs_recovery = false;
                self.station.emit(EventKind::Recovered, "runs again");
            }
        }
        match &self.overtime {
            Overtime::At(at) if *at <= now => {
                self.end_watch(false);
                let witness = witness(self.station, &self.guard, &self.pulse, true);
                match self.station.inbox.in_background(move || witness.diagnose()) {
                    Ok(result) => {
                        self.overtime =
                            Overtime::Diagnosing { until: now + evidence::TIME_LIMIT, result };
                    }
                    Err(_) => self.stop_overtime(None),
                }
            }
            Overtime::Diagnosing { until, result } => {
                let diagnosis = result.try_recv().ok();
                if diagnosis.is_some() || *until <= now {
                    self.stop_overtime(diagnosis);
                }
            }
            _ => {}
        }
    }

    fn stop_overtime(&mut self, diagnosis: Option<Diagnosis>) {
        let limit = format_duration(self.station.plan.max_runtime.unwrap_or_default());
        let diagnosis = diagnosis.unwrap_or_else(|| {
            Diagnosis::new(Cause::Unknown, "unknown: no diagnosis came in time")
        });
        let event =
            self.station.event(EventKind::Failed, format_args!("is over its time (limit {limit})"));
        let verdict = self.station.announce(event.with_diagnosis(diagnosis));
        self.stop(Ending::imposed(ending::STALLED, verdict));
    }

    fn fail(&mut self, status: u8, detail: &str) {
        if self.imposed.is_none() && self.exit.is_none() {
            let verdict = self.station.announce(self.station.event(EventKind::Failed, detail));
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
            Some(watch) => watch.abandon(),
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
        Outcome { ending, tree, worked_for, has_stalled: self.has_stalled }
    }

    fn natural_ending(&mut self) -> Ending {
        let exit = self.exit.unwrap_or(ExitStatus::from_raw(Signal::KILL.as_raw()));
        // Whoever sent the signal that the job died of meant to end it.
        if let Some(signal) =
            self.last_forwarded.filter(|sent| exit.signal() == Some(sent.as_raw()))
        {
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
        let verdict = self.station.announce(self.station.event(EventKind::Failed, detail));
        Ending { status, verdict: Some(verdict), is_natural: true }
    }
}

/// `will_stop` says that the job is stopped afterwards, so that it does no harm to interrupt it.
fn witness(station: &Station, guard: &Arc<Guard>, pulse: &Pulse, will_stop: bool) -> Witness {
    Witness {
        guard: Arc::clone(guard),
        output: Arc::clone(&station.output),
        pulse: pulse.clone(),
        environment: station.plan.environment.clone(),
        attach: will_stop || station.plan.attach,
    }
}

fn watch(station: &Station, limits: &Limits, witness: Witness) -> heeler::Result<()> {
    let pulse = witness.pulse.clone();
    let (will_stop, shares_output) = (station.plan.stops_on_stall, station.plan.alert_output);
    let watch = (station.dog.watch_builder(&station.plan.name))
        .grace(limits.grace)
        .periods(limits.periods)
        .start_grace(limits.start_grace)
        .diagnose_with(evidence::TIME_LIMIT, move || {
            if will_stop {
                witness.pulse.condemn();
            }
            let diagnosis = witness.diagnose();
            Evidence { diagnosis, output: shares_output.then(|| witness.output.tail()) }
        })
        .task()?;
    pulse.begin(watch);
    Ok(())
}
