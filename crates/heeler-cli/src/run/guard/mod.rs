//! Running a command under a guard: a second, small process that owns the command's tree.
//!
//! ```text
//! heeler run ── heeler-guard ── job ── the job's children
//! ```
//!
//! The guard adopts every orphan below it, so its descendants are exactly the job's, and it alone
//! signals them. It stops them when told to, when the supervisor dies, and when its deadline
//! passes, which needs no help from a supervisor that may be frozen.

mod keeper;
mod protocol;
mod schedule;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::Signal;

pub use keeper::{guard, is_guard};
pub use protocol::{Deadline, Order, Report, Terms};

use super::process::Process;
use super::sys::uptime;

const MAX_CAPTURE: u64 = 256 * 1024;

/// How a child's environment differs from ours. Later entries win, and `None` removes.
#[derive(Clone, Default)]
pub struct Environment(Vec<(String, Option<OsString>)>);

impl Environment {
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.push((name.to_owned(), Some(value.into())));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.push((name.to_owned(), None));
    }
}

/// The supervisor's end of a guard. Dropping it stops the tree.
pub struct Guard {
    socket: OwnedFd,
    process: Process,
}

impl Guard {
    /// Starts a guard that waits for [`Guard::start`] to run `words`.
    pub fn spawn(words: &[impl AsRef<OsStr>], environment: &Environment) -> anyhow::Result<Self> {
        let (socket, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        // This path still leads to our own code after an upgrade has replaced the file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(keeper::NAME).args(words);
        command.stdin(theirs).stdout(Stdio::null());
        for (name, value) in &environment.0 {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        // The signal thread reaps it.
        let child = command.spawn().context("cannot start a guard process")?;
        let process = Process::of_child(&child).context("the guard process died")?;
        Ok(Self { socket, process })
    }

    /// Starts the command with the given stdin, stdout and stderr.
    pub fn start(&self, terms: Terms, stdio: [BorrowedFd; 3]) -> anyhow::Result<()> {
        // That it can be sent to also proves that `process` is the guard, and no heir to its number.
        protocol::send(&self.socket, &Order::Start(terms), &stdio).context("the guard process died")
    }

    /// A guard that has left takes no orders, and [`Guard::next_report`] tells of that.
    pub fn order(&self, order: Order) {
        let _ = protocol::send(&self.socket, &order, &[]);
        // Someone may have sent it SIGSTOP.
        let _ = self.process.signal(Signal::CONT);
    }

    /// Waits for a report. `None` before [`Report::Gone`] means that the guard was killed.
    pub fn next_report(&self) -> Option<Report> {
        protocol::receive(&self.socket).map(|(report, _)| report)
    }

    /// Up to `limit` processes of the tree, the job's first process first.
    pub fn tree(&self, limit: usize) -> Vec<Process> {
        self.process.descendants(limit)
    }

    /// Runs the command as a short errand, and returns its status and the start of its output.
    ///
    /// Whatever it started is killed when it ends, or after `limit`.
    pub fn capture(&self, limit: Duration) -> anyhow::Result<(ExitStatus, String)> {
        let end = uptime() + limit;
        let deadline = Some(Deadline { term_at: end, kill_at: end });
        let terms = Terms { kill_after: Duration::ZERO, deadline, share_group: false };
        let (mut reader, writer) = io::pipe()?;
        let nothing = File::open("/dev/null")?;
        let output = thread::Builder::new().name("heeler-capture".into()).spawn(move || {
            let mut kept = Vec::new();
            let _ = reader.by_ref().take(MAX_CAPTURE).read_to_end(&mut kept);
            let _ = io::copy(&mut reader, &mut io::sink());
            String::from_utf8_lossy(&kept).into_owned()
        })?;
        self.start(terms, [nothing.as_fd(), writer.as_fd(), writer.as_fd()])?;
        drop(writer);

        let mut outcome = None;
        while let Some(report) = self.next_report() {
            match report {
                Report::Exited { status } => _ = outcome.get_or_insert(Some(status)),
                Report::Expired => _ = outcome.get_or_insert(None),
                Report::CannotStart { errno } => bail!(io::Error::from_raw_os_error(errno)),
                Report::Gone => {
                    let status = outcome.flatten();
                    let status = status.with_context(|| format!("no answer in {limit:?}"))?;
                    return Ok((ExitStatus::from_raw(status), output.join().unwrap_or_default()));
                }
                Report::Started { .. } | Report::Survivors(_) => {}
            }
        }
        bail!("the guard process died")
    }
}
