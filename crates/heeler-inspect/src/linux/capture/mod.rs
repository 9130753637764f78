//! Copying a thread's registers and stack.
//!
//! A sleeping thread is never woken: the kernel says where it is, and its stack holds still. A
//! running one has to be interrupted, by a [`timer`] in this process or by [`ptrace`] in another.

#[allow(unsafe_code)]
mod ptrace;
#[allow(unsafe_code)]
mod timer;
mod turn;

use std::sync::atomic::AtomicI32;
use std::time::{Duration, Instant};
use std::{fmt, io};

use gimli::{Register, X86_64};

use super::procfs::{self, Call, Position, Process, State, Task};
use super::stack::AddressSpace;
use crate::Cause;

/// The most bytes copied from a thread that is not kept waiting by the copy.
const COPY_LIMIT: u64 = 1 << 20;

/// How long a thread may be in the state that its cause does not describe, before that is believed.
pub(super) const SETTLING: Duration = Duration::from_millis(10);

/// What may be done to a thread that is running.
#[derive(Clone, Copy)]
pub(super) enum Method<'a> {
    /// Nothing: only wait for it to fall asleep.
    Watch,
    Timer,
    Ptrace(&'a Process),
}

/// The general registers and the instruction pointer, in DWARF's order. Some may be unknown.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Registers([Option<u64>; 17]);

impl Registers {
    pub fn get(&self, register: Register) -> Option<u64> {
        *self.0.get(usize::from(register.0))?
    }

    pub fn set(&mut self, register: Register, value: Option<u64>) {
        if let Some(slot) = self.0.get_mut(usize::from(register.0)) {
            *slot = value;
        }
    }

    fn at(position: Position) -> Self {
        use X86_64 as X;
        let mut registers = Self::default();
        registers.set(X::RSP, Some(position.stack_pointer));
        registers.set(X::RA, Some(position.instruction));
        let arguments = position.call.into_iter().flat_map(|call| call.arguments);
        for (value, register) in arguments.zip([X::RDI, X::RSI, X::RDX, X::R10, X::R8, X::R9]) {
            registers.set(register, Some(value));
        }
        registers
    }
}

/// A thread at one instant.
pub(super) struct Snapshot {
    pub registers: Registers,
    /// The memory from the stack pointer up.
    pub stack: Vec<u8>,
    /// Frames at or below this address are the inspector's own.
    pub boundary: u64,
}

impl Snapshot {
    /// Copies the stack of a thread that is holding still.
    fn copy(task: Task, space: &AddressSpace, registers: Registers) -> Result<Self, NoStack> {
        let start = registers.get(X86_64::RSP).unwrap_or(0);
        // The stack may have grown since the map was read, so its end is that of the next mapping.
        let length = space.end_of_mapping_from(start).map_or(0, |end| end - start);
        let stack = task.memory_up_to(start, length.min(COPY_LIMIT) as usize)?;
        Ok(Self { registers, stack, boundary: 0 })
    }

    /// The calling thread, from the frame that holds `boundary` outwards.
    #[allow(unsafe_code)]
    #[inline(never)]
    pub fn of_caller(task: Task, space: &AddressSpace, boundary: u64) -> Result<Self, NoStack> {
        let (instruction, stack_pointer, frame_pointer): (u64, u64, u64);
        // SAFETY: it only reads three registers into three others.
        unsafe {
            std::arch::asm!(
                "lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
                out("rax") instruction, out("rcx") stack_pointer, out("rdx") frame_pointer,
                options(nomem, nostack, preserves_flags),
            );
        }
        let mut registers = Registers::at(Position { call: None, stack_pointer, instruction });
        registers.set(X86_64::RBP, Some(frame_pointer));
        Ok(Self { boundary, ..Self::copy(task, space, registers)? })
    }

    /// The word at `address`, if it was copied.
    pub fn word(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.registers.get(X86_64::RSP)?)?;
        self.stack.get(offset as usize..)?.first_chunk().copied().map(u64::from_le_bytes)
    }
}

/// Why a stack could not be had.
#[derive(Debug)]
pub(super) enum NoStack {
    Ended,
    Running,
    NotScheduled,
    Masked,
    NoFreeSignal,
    OldKernel,
    NotDumpable,
    Denied,
    Debugged,
    NotNative,
    OutOfTime,
    Failed(io::Error),
}

impl From<io::Error> for NoStack {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            _ if procfs::is_gone(&error) => Self::Ended,
            io::ErrorKind::PermissionDenied => Self::Denied,
            _ => Self::Failed(error),
        }
    }
}

impl fmt::Display for NoStack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ended => "the thread has ended",
            Self::Running => "the thread is running; --attach stops it briefly to take one",
            Self::NotScheduled => "the thread got too little CPU time to hand one over",
            Self::Masked => "the thread is running with signals masked",
            Self::NoFreeSignal => "the application handles every signal that could ask for one",
            Self::OldKernel => "before Linux 5.10, asking a running thread could cause EINTR",
            Self::NotDumpable => {
                "the process is not dumpable, as after setuid; see PR_SET_DUMPABLE in prctl(2)"
            }
            Self::Denied => {
                "the kernel denies access: see CAP_SYS_PTRACE, kernel.yama.ptrace_scope and seccomp"
            }
            Self::NotNative => "this is a kernel thread or a 32-bit program",
            Self::OutOfTime => "the time for taking stacks ran out",
            Self::Debugged => "a debugger or tracer is attached to the thread",
            Self::Failed(error) => return write!(f, "cannot copy it: {error}"),
        })
    }
}

/// What a thread was last seen doing.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Seen {
    Running,
    /// In this system call, if it is in one that we may see.
    Asleep(Option<Call>),
}

pub(super) struct Capture {
    pub snapshot: Result<Snapshot, NoStack>,
    pub seen: Seen,
}

/// Copies a thread's stack, trying at least once and until `deadline`.
///
/// The stack is to show `cause`: not a busy thread's brief nap, nor a blocked one's brief waking.
pub(super) fn take(
    task: Task,
    space: &AddressSpace,
    method: Method<'_>,
    cause: Cause,
    deadline: Instant,
) -> Capture {
    let mut seen = Seen::Running;
    let snapshot = keep_trying(task, space, method, cause, deadline, &mut seen);
    Capture { snapshot, seen }
}

fn keep_trying(
    task: Task,
    space: &AddressSpace,
    method: Method<'_>,
    cause: Cause,
    deadline: Instant,
    seen: &mut Seen,
) -> Result<Snapshot, NoStack> {
    let started = Instant::now();
    let mut request: Option<timer::Request> = None;
    let mut obstacle = match method {
        Method::Watch => NoStack::Running,
        _ => NoStack::NotScheduled,
    };
    // How often the thread has gone to sleep, and when that number was first seen.
    let mut sleep = (u64::MAX, started);
    loop {
        if let Some(snapshot) = request.as_ref().and_then(timer::Request::answer) {
            *seen = Seen::Running;
            return Ok(snapshot);
        }
        let (status, now) = (task.status()?, Instant::now());
        if status.voluntary_switches != sleep.0 {
            sleep = (status.voluntary_switches, now);
        }
        match (status.state.ok_or(NoStack::Ended)?, method) {
            (State::Runnable, _) if !space.is_64_bit() => return Err(NoStack::NotNative),
            (State::Runnable, _) if cause == Cause::Blocked && now < started + SETTLING => {}
            (State::Runnable, Method::Watch) => {}
            (State::Runnable, Method::Ptrace(_)) if status.traced => return Err(NoStack::Debugged),
            (State::Runnable, Method::Ptrace(process)) => {
                *seen = Seen::Running;
                return ptrace::snapshot(process, task, space, deadline);
            }
            (State::Runnable, Method::Timer) if request.is_some() => {}
            (State::Runnable, Method::Timer) => {
                match timer::Request::send(task.tid, &status, space) {
                    Ok(sent) => (request, obstacle) = (Some(sent), NoStack::NotScheduled),
                    // The thread may yet unmask the signal or fall asleep.
                    Err(reason) => obstacle = reason,
                }
            }
            _ if cause == Cause::Busy && now < sleep.1 + SETTLING => {}
            _ => match copy_asleep(task, space, sleep.0, seen) {
                Ok(Some(snapshot)) => return Ok(snapshot),
                Ok(None) => {}
                // A thread that only naps can still answer the timer.
                Err(reason) if request.is_some() => obstacle = reason,
                Err(reason) => return Err(reason),
            },
        }
        if now >= deadline {
            return Err(obstacle);
        }
        std::thread::sleep(((now - started) / 16).max(Duration::from_micros(100)));
    }
}

/// Copies the stack of a thread that has gone to sleep `sleeps` times. `None` if it woke meanwhile.
fn copy_asleep(
    task: Task,
    space: &AddressSpace,
    sleeps: u64,
    seen: &mut Seen,
) -> Result<Option<Snapshot>, NoStack> {
    let before = std::mem::replace(seen, Seen::Asleep(None));
    if !space.is_64_bit() {
        return Err(NoStack::NotNative);
    }
    let cpu_time = task.exact_cpu_time();
    let position = task.position().map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied if task.is_own() => NoStack::NotDumpable,
        _ => error.into(),
    })?;
    let position = position.filter(|position| !timer::is_handlers(task, position.call));
    *seen = position.map_or(before, |position| Seen::Asleep(position.call));
    let Some(position) = position else { return Ok(None) };
    let snapshot = Snapshot::copy(task, space, Registers::at(position));
    let held_still = if cpu_time.is_some() {
        task.exact_cpu_time() == cpu_time
    } else {
        // In this order: a thread that ran and is asleep again has been counted by the second read.
        task.position()? == Some(position) && task.status()?.voluntary_switches == sleeps
    };
    held_still.then_some(snapshot).transpose()
}
