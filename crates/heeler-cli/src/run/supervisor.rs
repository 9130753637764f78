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
use super::lock::{Claim, Parting, Turn, Turnstile};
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
        loop {
            let claim = self.turnstile.as_mut().map(|it| it.enter(&mut self.station));
            let turn = match claim.transpose()? {
                None => None,
                Some(Claim::Held(turn)) => Some(turn),
                Some(Claim::Denied(ending)) => return Ok(ending),
            };
            let Outcome { ending, tree, worked_for } = self.run_once(turn)?;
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
                    let detail = format!("starts again in {}", format_duration(delay));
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
    fn rehearse(&mut self) -> anyhow::Result<Option<Ending>> {
        let plan = &self.station.plan;
        if let Some((source, limits)) = &plan.beats {
            source.prepare(*limits, &Pulse::default(), &mut Environment::default())?;
        }
        let Err(error) = plan.find_program() else { return Ok(None) };
        let (status, detail) = ending::failed_start(&plan.command[0], &error);
        Ok(Some(Ending::imposed(status, self.station.emit(EventKind::Failed, detail))))
    }

    /// The lock is released only once the tree is known to be gone. Otherwise it has to expire.
    fn run_once(&mut self, turn: Option<Turn>) -> anyhow::Result<Outcome> {
        let outcome = if self.station.has_to_end() {
            let ending = self.station.interruption();
            Ok(Outcome { ending, tree: Tree::Gone, worked_for: Duration::ZERO })
        } else {
            Run::start(&mut self.station, turn.as_ref().map(|turn| &turn.lease)).map(Run::supervise)
        };
        let is_clear = match outcome.as_ref().map(|outcome| outcome.tree) {
            Ok(Tree::Gone) | Err(_) => true,
            Ok(Tree::Undying) => false,
            Ok(Tree::Unguarded) => self.kill_strays(),
        };
        if let Some((turnstile, turn)) = self.turnstile.as_mut().zip(turn).filter(|_| is_clear) {
            let parting = match outcome.as_ref().map(|outcome| outcome.ending.status) {
                _ if self.station.shutdown.is_some() => Parting::Interrupted,
                Ok(0) => Parting::Succeeded,
                _ => Parting::Failed,
            };
            turnstile.leave(turn, parting, &mut self.station);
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
