//! The few system calls that have no safe wrapper. All of the command's `unsafe` is here.
#![allow(unsafe_code)]

use std::io::{self, PipeReader, PipeWriter};
use std::mem::{offset_of, zeroed};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::null_mut;
use std::time::Duration;

use libc::c_int;
use rustix::process::{Pid, Signal};
use rustix::time::{ClockId, clock_gettime};

/// Time since boot. All processes read the same value, and it runs on while the machine sleeps.
pub fn uptime() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// A set of signals, to block or to receive.
#[derive(Clone, Copy)]
pub struct SignalSet(libc::sigset_t);

impl SignalSet {
    pub fn of(signals: impl IntoIterator<Item = Signal>) -> Self {
        // SAFETY: on Linux, all zeroes is the empty set.
        let mut set = unsafe { zeroed() };
        for signal in signals {
            // SAFETY: `set` is initialised.
            unsafe { libc::sigaddset(&mut set, signal.as_raw()) };
        }
        Self(set)
    }

    pub fn all() -> Self {
        let mut all = Self::of([]);
        // SAFETY: the set is initialised.
        unsafe { libc::sigfillset(&mut all.0) };
        all
    }

    /// Blocks these signals in the calling thread and in the threads that it starts later.
    pub fn block(&self) {
        self.change_mask(libc::SIG_BLOCK);
    }

    pub fn unblock(&self) {
        self.change_mask(libc::SIG_UNBLOCK);
    }

    fn change_mask(&self, how: c_int) {
        // SAFETY: the set is initialised, and the old mask may be null.
        unsafe { libc::pthread_sigmask(how, &self.0, null_mut()) };
    }
}

/// Makes `command` start with no signal blocked, whatever its parent blocks.
pub fn unblock_signals_in(command: &mut Command) {
    let all = SignalSet::all();
    // SAFETY: changing the signal mask is safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            all.unblock();
            Ok(())
        });
    }
}

/// Whether we were started with `signal` ignored, as under `nohup`.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and a null new action changes nothing.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal.as_raw(), null_mut(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Undoes an inherited "ignore SIGCHLD", under which the kernel throws exit statuses away.
pub fn keep_exit_statuses() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// A signal that has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub signal: Signal,
    /// Raised by the kernel, as for Ctrl-C, and not by some process's `kill`.
    pub from_kernel: bool,
}

/// Blocked signals as a file. Unlike handlers, this leaves the dispositions that a job inherits.
pub struct SignalQueue(OwnedFd);

impl SignalQueue {
    pub fn new(set: SignalSet) -> io::Result<Self> {
        set.block();
        // SAFETY: the set is initialised, and nothing else owns the new descriptor.
        unsafe {
            let fd = check(libc::signalfd(-1, &set.0, libc::SFD_CLOEXEC))?;
            Ok(Self(OwnedFd::from_raw_fd(fd)))
        }
    }

    /// Waits for the next signal.
    pub fn next(&self) -> io::Result<Received> {
        type Info = libc::signalfd_siginfo;
        let mut info = [0; size_of::<Info>()];
        rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut info))?;
        let field = |at: usize| i32::from_ne_bytes(std::array::from_fn(|byte| info[at + byte]));
        let signal = Signal::from_named_raw(field(offset_of!(Info, ssi_signo)));
        Ok(Received {
            signal: signal.ok_or(io::ErrorKind::InvalidData)?,
            from_kernel: field(offset_of!(Info, ssi_code)) == libc::SI_KERNEL,
        })
    }
}

impl AsFd for SignalQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A timer that rings with SIGCONT, so that it wakes even a process that was sent SIGSTOP.
pub struct Alarm(libc::timer_t);

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let mut timer = null_mut();
        // SAFETY: all zeroes is a valid `sigevent`, and both pointers outlive the call.
        unsafe {
            let mut event: libc::sigevent = zeroed();
            event.sigev_notify = libc::SIGEV_SIGNAL;
            event.sigev_signo = libc::SIGCONT;
            check(libc::timer_create(libc::CLOCK_BOOTTIME, &mut event, &mut timer))?;
        }
        Ok(Self(timer))
    }

    /// Rings at the given [`uptime`], or never.
    pub fn set(&self, at: Option<Duration>) -> io::Result<()> {
        let at = at.map_or(Duration::ZERO, |at| at.max(Duration::from_nanos(1)));
        // SAFETY: all zeroes is a valid `itimerspec`, and the timer is never deleted.
        unsafe {
            let mut setting: libc::itimerspec = zeroed();
            setting.it_value.tv_sec = at.as_secs() as _;
            setting.it_value.tv_nsec = at.subsec_nanos() as _;
            // Ringing again undoes a SIGSTOP that came just after the first ring.
            setting.it_interval.tv_nsec = 10_000_000;
            check(libc::timer_settime(self.0, libc::TIMER_ABSTIME, &setting, null_mut()))?;
        }
        Ok(())
    }
}

/// Has the kernel send SIGKILL when this is dropped, or when its process dies in any way.
///
/// Closing one end of a pipe signals the owner of the other. Unlike a parent-death signal, that
/// can reach a whole process group. The kernel remembers the owner itself and not its number, so
/// a reused number is never hit.
pub struct Tripwire {
    _ends: (PipeReader, PipeWriter),
}

impl Tripwire {
    /// Aims at a child that has not been reaped, or at the group that it leads.
    pub fn new(child: Pid, whole_group: bool) -> io::Result<Self> {
        const F_SETSIG: c_int = 10;
        let owner = if whole_group { -child.as_raw_pid() } else { child.as_raw_pid() };
        let (reader, writer) = io::pipe()?;
        for end in [reader.as_raw_fd(), writer.as_raw_fd()] {
            // SAFETY: the descriptor is open, and these requests take plain integers.
            unsafe {
                check(libc::fcntl(end, libc::F_SETOWN, owner))?;
                check(libc::fcntl(end, F_SETSIG, libc::SIGKILL))?;
                check(libc::fcntl(end, libc::F_SETFL, libc::O_ASYNC))?;
            }
        }
        Ok(Self { _ends: (reader, writer) })
    }
}
