//! The guard process itself: one thread that starts a job, and ends when its whole tree has.

use std::collections::HashSet;
use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::{env, io};

use anyhow::{Context, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getpid, getrlimit, kill_process,
    set_child_subreaper, setpgid, setrlimit, wait,
};
use rustix::stdio::stdin;

use super::protocol::{self, Order, Report, Terms};
use super::schedule::{Schedule, Step};
use crate::run::process::Process;
use crate::run::sys::{self, Alarm, SignalQueue, SignalSet, Tripwire, uptime};

pub const NAME: &str = "heeler-guard";
const SURVIVORS_NAMED: usize = 16;

/// Whether a supervisor started this process as a guard.
pub fn is_guard() -> bool {
    env::args_os().next().is_some_and(|name| name == NAME)
}

/// Runs as the guard. The arguments are the job, and standard input is the socket to the supervisor.
pub fn guard() -> anyhow::Result<ExitCode> {
    SignalSet::all().block();
    rustix::thread::set_name(&CString::new(NAME)?)?;
    set_child_subreaper(Some(getpid()))?;
    let myself = Process::myself()?;
    let signals = SignalQueue::new(SignalSet::of([Signal::CHILD, Signal::CONT]))?;
    let alarm = Alarm::new().context("cannot create a timer")?;

    let Some((Order::Start(terms), files)) = protocol::receive(stdin()) else {
        bail!("the job was not started, because its supervisor is gone");
    };
    let stdio = files.try_into().ok().context("the job's standard files did not arrive")?;
    if terms.deadline.is_some_and(|deadline| deadline.term_at <= uptime()) {
        report(&Report::Expired);
    } else {
        match start(stdio, &terms) {
            Ok(job) => Keeper::new(myself, job, &terms)?.keep(&signals, &alarm)?,
            Err(error) => {
                let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
                report(&Report::CannotStart { errno });
            }
        }
    }
    report(&Report::Gone);
    Ok(ExitCode::SUCCESS)
}

fn report(report: &Report) {
    // Without a supervisor there is no one to tell, and the tree still has to be stopped.
    let _ = protocol::send(stdin(), report, &[]);
}

/// Starts the job, and leaves the supervisor's process group so as to survive its SIGKILL.
fn start(stdio: [OwnedFd; 3], terms: &Terms) -> io::Result<Pid> {
    let [input, output, errors] = stdio;
    let mut words = env::args_os().skip(1);
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).stdin(input).stdout(output).stderr(errors);
    sys::unblock_signals_in(&mut command);
    if !terms.share_group {
        setpgid(None, None)?;
        command.process_group(0);
    }
    Ok(Pid::from_child(&command.spawn()?))
}

struct Keeper {
    myself: Process,
    /// The job's first process, until it is reaped and its number means nothing.
    job: Option<Pid>,
    tripwire: Option<Tripwire>,
    schedule: Schedule,
    /// Number and start time of those that have had SIGTERM. Many take a second one as "at once".
    terminated: HashSet<(u32, u64)>,
    is_supervised: bool,
}

impl Keeper {
    fn new(myself: Process, job: Pid, terms: &Terms) -> io::Result<Self> {
        let tripwire = Some(Tripwire::new(job, !terms.share_group)?);
        setpgid(None, None)?;
        // Each process of the tree takes a descriptor while it is being signalled.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        report(&Report::Started { pid: job.as_raw_pid().unsigned_abs() });
        Ok(Self {
            myself,
            job: Some(job),
            tripwire,
            schedule: Schedule::new(terms),
            terminated: HashSet::new(),
            is_supervised: true,
        })
    }

    fn keep(mut self, signals: &SignalQueue, alarm: &Alarm) -> io::Result<()> {
        while self.reap()? {
            while let Some(step) = self.schedule.poll(uptime()) {
                self.take(step);
            }
            alarm.set(self.schedule.next())?;

            let socket = stdin();
            let mut sources =
                [PollFd::new(signals, PollFlags::IN), PollFd::new(&socket, PollFlags::IN)];
            let open = if self.is_supervised { 2 } else { 1 };
            retry_on_intr(|| poll(&mut sources[..open], None))?;
            let [has_signal, has_order] = sources.map(|source| !source.revents().is_empty());
            if has_signal {
                signals.next()?;
            }
            if has_order {
                self.obey(protocol::receive(socket).map(|(order, _)| order));
            }
        }
        Ok(())
    }

    /// Collects the dead, and says whether any process is left.
    ///
    /// Every orphan of the tree becomes our child, so having no child proves the tree gone.
    fn reap(&mut self) -> io::Result<bool> {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if self.job == Some(pid) => {
                    self.job = None;
                    self.schedule.handle_job_exit(uptime());
                    report(&Report::Exited { status: status.as_raw() });
                }
                Ok(Some(_)) => {}
                Ok(None) => return Ok(true),
                Err(Errno::CHILD) => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn obey(&mut self, order: Option<Order>) {
        match order {
            Some(Order::Extend(deadline)) => self.schedule.handle_extension(deadline),
            Some(Order::SignalJob(signal)) => {
                if let (Some(job), Some(signal)) = (self.job, Signal::from_named_raw(signal)) {
                    let _ = kill_process(job, signal);
                }
            }
            Some(Order::SignalTree(signal)) => {
                if let Some(signal) = Signal::from_named_raw(signal) {
                    self.signal_tree(signal);
                }
            }
            Some(Order::Stop) => self.schedule.handle_stop(uptime()),
            Some(Order::Kill) => self.schedule.handle_kill(uptime()),
            Some(Order::Start(_)) | None => {
                self.is_supervised = false;
                self.schedule.handle_stop(uptime());
            }
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::ReportExpiry => report(&Report::Expired),
            Step::Terminate => {
                let had_one = std::mem::take(&mut self.terminated);
                for (process, identity) in self.tree() {
                    if !had_one.contains(&identity) {
                        deliver(&process, Signal::TERM);
                    }
                    self.terminated.insert(identity);
                }
            }
            Step::Kill => {
                // This takes the job's group in one stroke, however fast its members fork.
                self.tripwire = None;
                self.signal_tree(Signal::KILL);
            }
            Step::ReportSurvivors => {
                let survivors = self.myself.descendants(SURVIVORS_NAMED);
                let described = survivors.iter().filter_map(|process| {
                    let stat = process.stat()?;
                    Some(format!("{} ({:?}, state {})", process.pid(), stat.name, stat.state))
                });
                report(&Report::Survivors(described.collect()));
            }
        }
    }

    fn signal_tree(&mut self, signal: Signal) {
        for (process, identity) in self.tree() {
            deliver(&process, signal);
            if signal == Signal::TERM {
                self.terminated.insert(identity);
            }
        }
    }

    fn tree(&self) -> Vec<(Process, (u32, u64))> {
        let identified = self.myself.descendants(usize::MAX).into_iter().map(|process| {
            let identity = (process.pid(), process.stat().map_or(0, |stat| stat.started));
            (process, identity)
        });
        identified.collect()
    }
}

/// A failure needs no handling: the process is gone, or will be reported as a survivor.
fn deliver(process: &Process, signal: Signal) {
    let _ = process.signal(signal);
    // A stopped process acts on nothing but SIGKILL until it is continued.
    let _ = process.signal(Signal::CONT);
}
