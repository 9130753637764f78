//! Asking a running thread of this process to copy its own stack.
//!
//! The request is a one-shot timer on the thread's CPU clock. Since Linux 5.10 such a timer raises
//! its signal only as the thread returns to user space, so unlike `tgkill` it cannot make a system
//! call fail with `EINTR`. The handler copies and returns. Unwinding there would crash or deadlock
//! a thread that was itself unwinding.
//!
//! A [`Turn`] says who may touch a slot's answer. Slots are static, so no handler can outlive its
//! buffer.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};
use std::{io, mem, ptr};

use super::super::procfs::{Call, Status, Task};
use super::super::stack::AddressSpace;
use super::super::system::{self, CpuClock};
use super::turn::{FREE, Turn};
use super::{AtomicI32, NoStack, Registers, Snapshot};

/// The most bytes copied, which bounds how long the thread is kept from its work.
const COPY_LIMIT: usize = 256 * 1024;
const PAGE: usize = 4096;

struct Answer {
    registers: [u64; 17],
    length: usize,
    stack: [u8; COPY_LIMIT],
}

struct Slot {
    turn: Turn,
    answer: UnsafeCell<Answer>,
}

// SAFETY: `turn` gives `answer` to one thread at a time.
unsafe impl Sync for Slot {}

/// All zeroes, so a slot takes no memory until it is used.
static SLOTS: [Slot; 8] = [const {
    Slot {
        turn: Turn(AtomicI32::new(FREE)),
        answer: UnsafeCell::new(Answer { registers: [0; 17], length: 0, stack: [0; COPY_LIMIT] }),
    }
}; 8];

/// An outstanding request, which is withdrawn when dropped.
pub(super) struct Request {
    slot: &'static Slot,
    timer: Option<libc::timer_t>,
}

impl Request {
    pub fn send(tid: u32, status: &Status, space: &AddressSpace) -> Result<Self, NoStack> {
        if system::kernel_version().is_none_or(|version| version < (5, 10)) {
            return Err(NoStack::OldKernel);
        }
        let signal = claim_signal().ok_or(NoStack::NoFreeSignal)?;
        if status.masked_signals >> (signal - 1) & 1 == 1 {
            return Err(NoStack::Masked);
        }
        let slot = SLOTS.iter().find(|slot| slot.turn.reserve());
        let mut request = Self { slot: slot.ok_or(NoStack::OutOfTime)?, timer: None };

        // SAFETY: the slot is reserved for this thread.
        let answer = unsafe { &mut *request.slot.answer.get() };
        // Take the buffer's page faults here, and not in the handler.
        answer.stack.iter_mut().step_by(PAGE).for_each(|byte| *byte = 0);
        request.slot.turn.ask(tid);
        // `io_uring_enter` does the work of a return to user space early, and then sees the signal.
        // A timer on user time never expires in there, but is slow for a thread that seldom leaves
        // the kernel.
        let clock = if space.has_io_uring() { CpuClock::User } else { CpuClock::Total };
        request.start_timer(tid, clock, signal)?;
        Ok(request)
    }

    fn start_timer(&mut self, tid: u32, clock: CpuClock, signal: c_int) -> io::Result<()> {
        // SAFETY: zeroes are valid for both structures, and each pointer is to a live local.
        unsafe {
            let mut event: libc::sigevent = mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = signal;
            event.sigev_notify_thread_id = tid.cast_signed();
            let mut timer = ptr::null_mut();
            if libc::timer_create(clock.of(tid), &mut event, &mut timer) != 0 {
                return Err(io::Error::last_os_error());
            }
            self.timer = Some(timer);

            let mut once: libc::itimerspec = mem::zeroed();
            once.it_value.tv_nsec = 1;
            if libc::timer_settime(timer, 0, &once, ptr::null_mut()) != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    }

    pub fn answer(&self) -> Option<Snapshot> {
        self.slot.turn.is_answered().then(|| {
            // SAFETY: an answered slot belongs to its requester until that is dropped.
            let answer = unsafe { &*self.slot.answer.get() };
            let stack = answer.stack[..answer.length].to_vec();
            Snapshot { registers: Registers(answer.registers.map(Some)), stack, boundary: 0 }
        })
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(timer) = self.timer {
            // SAFETY: the timer is ours, and is deleted once.
            unsafe { libc::timer_delete(timer) };
        }
        self.slot.turn.withdraw();
    }
}

/// Whether `call` is the handler's, which sleeps while another thread changes the memory map.
pub(super) fn is_handlers(task: Task, call: Option<Call>) -> bool {
    call.is_some_and(|Call { number, arguments: [from, ..] }| {
        number == libc::SYS_process_vm_readv && from == u64::from(task.tid)
    })
}

/// A signal that leads to [`copy_own_stack`], taking one that the application has left alone if
/// need be. It looks every time, since the application may have taken the last one since.
///
/// `SIGURG` comes first because a stray one is ignored by default, and debuggers let it pass.
fn claim_signal() -> Option<c_int> {
    static CLAIMING: Mutex<()> = Mutex::new(());
    let _claiming = CLAIMING.lock().unwrap_or_else(PoisonError::into_inner);

    // A static, because a function need not have the same address wherever it is named.
    static HANDLER: extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) = copy_own_stack;
    let handler = HANDLER as libc::sighandler_t;
    let mut candidates =
        [libc::SIGURG].into_iter().chain((libc::SIGRTMIN()..libc::SIGRTMAX()).rev());
    // SAFETY: zeroes are a valid `sigaction`, each pointer is null or to a live local, and the
    // handler has the signature that `SA_SIGINFO` calls for.
    candidates.find(|&signal| unsafe {
        let mut found: libc::sigaction = mem::zeroed();
        if libc::sigaction(signal, ptr::null(), &mut found) != 0 {
            return false;
        }
        if found.sa_sigaction != libc::SIG_DFL {
            return found.sa_sigaction == handler;
        }
        let mut ours: libc::sigaction = mem::zeroed();
        ours.sa_sigaction = handler;
        // Without `SA_ONSTACK` the signal would kill a thread that is near the end of its stack.
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigfillset(&mut ours.sa_mask);
        let installed = libc::sigaction(signal, &ours, &mut found) == 0;
        let lost_a_race = found.sa_sigaction != libc::SIG_DFL;
        if lost_a_race {
            libc::sigaction(signal, &found, ptr::null_mut());
        }
        installed && !lost_a_race
    })
}

/// The signal handler. It uses only atomics and system calls, and cannot fault or panic.
extern "C" fn copy_own_stack(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    use libc::{REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    use libc::{REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP};
    const DWARF_ORDER: [c_int; 17] = [
        REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15, REG_RIP,
    ];

    // A handler that replaced this one may pass the signal on without a context.
    if context.is_null() {
        return;
    }
    // SAFETY: the kernel passes a `ucontext_t`, and the other two are the thread's own.
    let (saved, errno, control_block) = unsafe {
        let saved = &(*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs;
        (saved, *libc::__errno_location(), libc::pthread_self() as usize)
    };
    let tid = system::current_thread();
    let stack_pointer = saved[REG_RSP as usize] as usize;
    // A spawned thread's control block sits just above its stack. Any other stack is copied up to
    // the limit or the first unmapped page.
    let length = control_block.wrapping_sub(stack_pointer).min(COPY_LIMIT);

    for slot in &SLOTS {
        slot.turn.answer(tid, || {
            // SAFETY: it is the handler's turn.
            let answer = unsafe { &mut *slot.answer.get() };
            for (value, register) in answer.registers.iter_mut().zip(DWARF_ORDER) {
                *value = saved[register as usize].cast_unsigned();
            }
            let stack = &mut answer.stack[..length];
            answer.length = system::read_memory(tid, stack_pointer as u64, stack).unwrap_or(0);
        });
    }
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
}
