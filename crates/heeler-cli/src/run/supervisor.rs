//! The life of `heeler run`: take the lock, run the job, let go, and perhaps start over.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use heeler::{EventKind, format_duration};
use rustix::io::Errno;
use rustix::process::{Signal, WaitId, WaitIdOptions, getpid, set_child_subreaper, waitid};

use super::beats::Pulse;
use super::ending::{self, Ending};
use super::guard::Environment;
use super::job::{Outcome, Run, Tree};
use super::lease::{Claim, Lease, Parting, Turnstile};
use super::process::Process;
use super::restart::{Next, Restarts};
use super::station::Station;

const STRAY_TIME: Duration = Duration::from_secs(5);

pub struct Supervisor {
    pub station: Station,
    turnstile: Option<Turnstile>,
    restarts: Restarts,
    /// This process, if every descendant that it can ever have is of its own making.
    sole_ancestor: Option<Process>,
}

impl Supervisor {
    pub fn new(
        station: Station,
        turnstile: Option<Turnstile>,
        restarts: Restarts,
    ) -> anyhow::Result<Self> {
        let myself = Process::myself()?;
        myself
            .signal(Signal::CONT)
            .context("cannot signal through a process handle (Linux 5.1)")?;
        // A shell that ran `exec heeler` may have left us children, and PID 1 adopts strangers.
        let sole_ancestor = (!has_children() && !getpid().is_init()).then_some(myself);
        if sole_ancestor.is_some() {
            set_child_subreaper(Some(getpid()))?;
        }
        Ok(Self { station, turnstile, restarts, sole_ancestor })
    }

    pub fn supervise(&mut self) -> anyhow::Result<Ending> {
        if self.turnstile.is_some()
            && let Some(ending) = self.rehearse()?
        {
            return Ok(ending);
        }
        let mut incidents = Incidents::default();
        loop {
            let lease = match self.turnstile.as_mut().map(|it| it.enter(&mut self.station)) {
                None => None,
                Some(claim) => match claim? {
                    Claim::Held(lease) => Some(lease),
                    Claim::Denied(ending) => return Ok(ending),
                },
            };
            let outcome = self.run_once(lease, &mut incidents.needs_recovery)?;
            incidents.record(&outcome, self.station.plan.beats.is_some());
            let Outcome { ending, tree, worked_for, .. } = outcome;
            if self.station.shutdown.is_some() || tree != Tree::Gone || ending.is_final() {
                return Ok(ending);
            }
            match self.restarts.after_run(ending.status == 0, worked_for, Instant::now()) {
                Next::Exit => return Ok(ending),
                Next::GiveUp { budget } => {
                    let detail = format_args!("is not restarted again: its budget is {budget}");
                    self.station.emit(EventKind::GaveUp, detail);
                    return Ok(ending);
                }
                Next::RestartIn(delay) => {
                    let detail = format_args!("starts again in {}", format_duration(delay));
                    self.station.emit(EventKind::Restarting, detail);
                    self.station.wait_for(Some(Instant::now() + delay), || None::<()>);
                    if let Some(signal) = self.station.shutdown {
                        return Ok(Ending::by_signal(signal));
                    }
                }
            }
        }
    }

    /// Tries what a start needs, so that a standby does not learn of a fault only at a failover.
    fn rehearse(&self) -> anyhow::Result<Option<Ending>> {
        let (station, plan) = (&self.station, &self.station.plan);
        if let Some((source, limits)) = &plan.beats {
            source.prepare(*limits, &Pulse::default(), &mut Environment::default())?;
        }
        Ok(plan.find_program().err().map(|error| {
            let (status, detail) = ending::failed_start(&plan.command[0], &error);
            Ending::imposed(status, station.announce(station.event(EventKind::Failed, detail)))
        }))
    }

    /// The lock is released only once the tree is known to be gone. Otherwise it has to expire.
    fn run_once(
        &mut self,
        lease: Option<Lease>,
        needs_recovery: &mut bool,
    ) -> anyhow::Result<Outcome> {
        let outcome = if self.station.has_to_end() {
            let ending = Ending::by_signal(self.station.shutdown.unwrap_or(Signal::TERM));
            Ok(Outcome { ending, tree: Tree::Gone, worked_for: Duration::ZERO, has_stalled: false })
        } else {
            Run::start(&mut self.station, lease.as_ref()).map(|run| run.supervise(needs_recovery))
        };
        let is_clear = match outcome.as_ref().map(|outcome| outcome.tree) {
            Ok(Tree::Gone) | Err(_) => true,
            Ok(Tree::Undying) => false,
            Ok(Tree::Unguarded) => self.kill_strays(),
        };
        if let Some((turnstile, lease)) = self.turnstile.as_mut().zip(lease).filter(|_| is_clear) {
            let parting = match outcome.as_ref().map(|outcome| outcome.ending.status) {
                _ if self.station.shutdown.is_some() => Parting::Interrupted,
                Ok(0) => Parting::Succeeded,
                _ => Parting::Failed,
            };
            turnstile.leave(lease, parting, &mut self.station);
        }
        outcome
    }

    /// The guard's death has killed the job's process group. This takes what had left the group,
    /// where that can be told from strangers, and says whether the tree is known to be gone.
    fn kill_strays(&self) -> bool {
        let Some(myself) = &self.sole_ancestor else { return false };
        let give_up = Instant::now() + STRAY_TIME;
        while Instant::now() < give_up {
            if !has_children() {
                return true;
            }
            for stray in myself.descendants(256) {
                let _ = stray.signal(Signal::KILL);
            }
            thread::sleep(Duration::from_millis(5));
        }
        false
    }
}

fn has_children() -> bool {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let of_any_kind = WaitIdOptions::from_bits_retain(libc::__WALL as _);
    waitid(WaitId::All, peek | of_any_kind).err() != Some(Errno::CHILD)
}

/// Which failures the next run has to close itself.
///
/// A first beat closes the stall or the failure that began a bad streak, but not a failure that
/// followed a stall, and a job without beats has nothing to close any.
#[derive(Default)]
struct Incidents {
    has_open_stall: bool,
    needs_recovery: bool,
}

impl Incidents {
    fn record(&mut self, outcome: &Outcome, has_beats: bool) {
        self.has_open_stall &= outcome.worked_for.is_zero();
        self.has_open_stall |= outcome.has_stalled;
        let verdict = outcome.ending.verdict.as_ref().map(heeler::Event::kind);
        self.needs_recovery = verdict.is_some()
            && (self.needs_recovery
                || (verdict == Some(EventKind::Failed) && (!has_beats || self.has_open_stall)));
    }
}
