//! Stacks of threads that crash, deadlock or see `EINTR` under simpler ways of taking them.

use std::hint::black_box;
use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, panic, ptr, thread};

use heeler_inspect::{Inspector, ThreadId};

use crate::{names, start};

/// One round of a thread's work, which says whether it went as it does undisturbed.
type Round = fn() -> bool;

const TARGETS: [(&str, Round); 10] = [
    ("panics", panics),
    ("allocates", allocates),
    ("loads_a_library", loads_a_library),
    ("unwinds_itself", unwinds_itself),
    ("hides_its_frame", hides_its_frame),
    ("polls_tightly", polls_tightly),
    ("polls_briefly", polls_briefly),
    ("reads_with_a_timeout", reads_with_a_timeout),
    ("sleeps_deep_down", sleeps_deep_down),
    (CHURN, starts_threads),
];

/// The target whose short-lived threads are captured in its place.
const CHURN: &str = "starts_threads";
static LATEST_THREAD: Mutex<Option<ThreadId>> = Mutex::new(None);

#[inline(never)]
fn panics() -> bool {
    let caught = panic::catch_unwind(|| {
        let _dropped = black_box(vec![String::from("dropped while unwinding"); 20]);
        panic::resume_unwind(Box::new(0));
    });
    black_box(caught).is_err()
}

#[inline(never)]
fn allocates() -> bool {
    let blocks: Vec<_> = (0..18).map(|power| black_box(vec![7_u8; 1 << power])).collect();
    blocks.iter().all(|block| block.last() == Some(&7))
}

#[inline(never)]
fn loads_a_library() -> bool {
    // SAFETY: the library is part of glibc, and the handle is closed once.
    unsafe {
        let library = libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW);
        !library.is_null() && libc::dlclose(library) == 0
    }
}

#[inline(never)]
fn unwinds_itself() -> bool {
    let trace = std::backtrace::Backtrace::force_capture();
    trace.status() == std::backtrace::BacktraceStatus::Captured
}

/// Moves the stack pointer behind the back of the unwind table, and checks what it pushed.
#[inline(never)]
fn hides_its_frame() -> bool {
    let popped: u64;
    // SAFETY: it pops what it pushes, and names the registers that it changes.
    unsafe {
        std::arch::asm!(
            "push 0x1234", "mov ecx, 100000", "2:", "dec ecx", "jnz 2b", "pop rax",
            out("rax") popped, out("rcx") _,
        );
    }
    popped == 0x1234
}

#[inline(never)]
fn polls_tightly() -> bool {
    // SAFETY: the set of descriptors is empty.
    unsafe { libc::poll(ptr::null_mut(), 0, 0) == 0 }
}

#[inline(never)]
fn polls_briefly() -> bool {
    // SAFETY: the set of descriptors is empty.
    unsafe { libc::poll(ptr::null_mut(), 0, 1) == 0 }
}

#[inline(never)]
fn reads_with_a_timeout() -> bool {
    let (mut socket, _peer) = UnixStream::pair().unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(1))).unwrap();
    socket.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

#[inline(never)]
fn sleeps_deep_down() -> bool {
    #[inline(never)]
    fn descend(depth: u32) -> bool {
        // SAFETY: it takes no pointer.
        black_box(if depth == 0 { unsafe { libc::usleep(500) == 0 } } else { descend(depth - 1) })
    }
    black_box(descend(10_000))
}

#[inline(never)]
fn starts_threads() -> bool {
    let brief = thread::spawn(|| {
        *LATEST_THREAD.lock().unwrap() = Some(ThreadId::current());
        // SAFETY: it takes no pointer.
        unsafe { libc::usleep(500) == 0 }
    });
    brief.join().unwrap()
}

#[derive(Default)]
struct Tally {
    rounds: AtomicU64,
    harmed: AtomicU64,
    done: AtomicBool,
}

pub fn run(captures: usize) {
    let open = || fs::read_dir("/proc/self/fd").unwrap().count();
    let (started, open_before) = (Instant::now(), open());
    thread::scope(|scope| {
        for (name, round) in TARGETS {
            scope.spawn(move || torment(name, round, captures.div_ceil(TARGETS.len())));
        }
    });
    // A target's last round may still have sockets open.
    thread::sleep(Duration::from_millis(500));
    assert_eq!(open(), open_before, "descriptors were leaked");
    println!("{captures} stacks in {:.0?}, and no thread was harmed", started.elapsed());
}

fn torment(name: &str, round: Round, captures: usize) {
    let tally = Arc::new(Tally::default());
    let theirs = Arc::clone(&tally);
    let id = start(move || {
        while !theirs.done.load(Relaxed) {
            theirs.harmed.fetch_add(u64::from(!round()), Relaxed);
            theirs.rounds.fetch_add(1, Relaxed);
        }
    });
    let (mut inspector, mut taken, mut missed, mut whole) = (Inspector::new(), 0, 0, 0);
    while taken < captures {
        let latest = LATEST_THREAD.lock().unwrap().filter(|_| name == CHURN);
        let Some(frames) = inspector.stack(latest.unwrap_or(id)) else {
            missed += 1;
            thread::sleep(Duration::from_micros(100));
            continue;
        };
        let is_foreign = |&(other, _): &(&str, Round)| other != name && names(&frames, other);
        assert!(!TARGETS.iter().any(is_foreign), "{name} got another's frames: {frames:#?}");
        assert!(!names(&frames, "copy_own_stack"), "{name} got the handler's frames: {frames:#?}");
        taken += 1;
        whole += usize::from(names(&frames, "thread_start"));
    }

    let (rounds, waiting) = (tally.rounds.load(Relaxed), Instant::now());
    while tally.rounds.load(Relaxed) == rounds {
        assert!(waiting.elapsed() < Duration::from_secs(30), "{name} has stopped");
        thread::sleep(Duration::from_millis(1));
    }
    tally.done.store(true, Relaxed);
    assert_eq!(tally.harmed.load(Relaxed), 0, "rounds of {name} went wrong");
    println!(
        "{name:22} {taken} stacks, {whole} whole, {missed} tries without one; {rounds} rounds"
    );
}
