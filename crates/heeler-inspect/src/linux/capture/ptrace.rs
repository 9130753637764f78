//! Stopping a running thread of another process for long enough to copy its stack.

use std::ffi::c_int;
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

use super::super::procfs::{Process, Task};
use super::super::stack::AddressSpace;
use super::{NoStack, Registers, Snapshot};

pub(super) fn snapshot(
    process: &Process,
    task: Task,
    space: &AddressSpace,
    deadline: Instant,
) -> Result<Snapshot, NoStack> {
    // A thread that never reaches its stop cannot be detached, except by its tracer's exit. So the
    // tracer is a thread that ends here.
    thread::scope(|scope| {
        let tracer = thread::Builder::new().name("heeler-ptrace".to_owned());
        let tracer = tracer.spawn_scoped(scope, || trace(process, task, space, deadline))?;
        tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn trace(
    process: &Process,
    task: Task,
    space: &AddressSpace,
    deadline: Instant,
) -> Result<Snapshot, NoStack> {
    // Seizing does nothing to a thread, and keeps its id from being reused while we check whose it is.
    command(libc::PTRACE_SEIZE as _, task, 0)?;
    if !process.has(task) {
        return Err(NoStack::Ended);
    }
    command(libc::PTRACE_INTERRUPT as _, task, 0)?;

    // Polling, because `waitpid` could take an exit status that the caller is waiting for.
    let registers = loop {
        match registers(task) {
            Some(registers) => break registers,
            None if Instant::now() >= deadline => return Err(NoStack::NotScheduled),
            None => thread::sleep(Duration::from_micros(20)),
        }
    };
    let snapshot = Snapshot::copy(task, space, registers);
    // This fails only if the thread was killed meanwhile.
    let _ = command(libc::PTRACE_DETACH as _, task, intercepted_signal(task));
    snapshot
}

/// Makes a request whose argument is a number. The C libraries disagree on the request's type.
fn command(request: i64, task: Task, argument: c_int) -> io::Result<()> {
    // SAFETY: the requests made through here take no pointers.
    let result = unsafe { libc::ptrace(request as _, task.tid, 0_usize, argument as usize) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// `None` until the thread has stopped.
fn registers(task: Task) -> Option<Registers> {
    // SAFETY: zeroes are a valid `user_regs_struct`, which is what the request writes.
    let (result, r) = unsafe {
        let mut registers: libc::user_regs_struct = mem::zeroed();
        let into = ptr::from_mut(&mut registers);
        (libc::ptrace(libc::PTRACE_GETREGS, task.tid, 0_usize, into), registers)
    };
    let in_dwarf_order = [
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12,
        r.r13, r.r14, r.r15, r.rip,
    ];
    (result == 0).then(|| Registers(in_dwarf_order.map(Some)))
}

/// The signal, or 0, that the thread stopped for ahead of our interrupt. It must be handed back.
fn intercepted_signal(task: Task) -> c_int {
    // SAFETY: zeroes are a valid `siginfo_t`, which is what the request writes.
    let signal = unsafe {
        let mut signal: libc::siginfo_t = mem::zeroed();
        libc::ptrace(libc::PTRACE_GETSIGINFO, task.tid, 0_usize, ptr::from_mut(&mut signal));
        signal
    };
    if signal.si_code >> 8 == libc::PTRACE_EVENT_STOP { 0 } else { signal.si_signo }
}
