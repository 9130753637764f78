//! Looking does no harm.

use std::hint::black_box;
use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{panic, ptr};

use heeler_inspect::Inspector;
use testkit::{ms, wait_for};

use crate::{Running, Subject, isolated, names, spin};

fn capture_often(subject: &Subject, function: &str, times: u32) {
    let mut inspector = Inspector::new();
    for _ in 0..times {
        wait_for("a stack", || inspector.stack(subject.id).filter(|it| names(it, function)));
    }
}

#[inline(never)]
pub fn panic_and_allocate() {
    let caught = panic::catch_unwind(|| {
        let _dropped = black_box(vec![String::from("dropped while unwinding"); 20]);
        panic::resume_unwind(Box::new(0));
    });
    assert!(black_box(caught).is_err());
}

#[test]
fn a_thread_that_panics_and_allocates_in_a_loop_survives_thousands_of_captures() {
    let rounds = Arc::new(AtomicU32::new(0));
    let counted = Arc::clone(&rounds);
    let subject = Subject::start("panicker", move |running| {
        while running.get() {
            panic_and_allocate();
            counted.fetch_add(1, Relaxed);
        }
    });
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| capture_often(&subject, "panic_and_allocate", 500));
        }
    });
    let before = rounds.load(Relaxed);
    testkit::wait_until("the thread to go on", || rounds.load(Relaxed) > before);
}

/// Repeats `was_interrupted`, which makes one system call, while stacks are taken.
fn assert_never_interrupted(mut was_interrupted: impl FnMut() -> bool + Send + 'static) {
    let interruptions = Arc::new(AtomicU32::new(0));
    let counted = Arc::clone(&interruptions);
    let subject = Subject::start("caller", move |running| {
        while running.get() {
            counted.fetch_add(was_interrupted().into(), Relaxed);
        }
    });
    capture_often(&subject, "thread_start", 300);
    assert_eq!(interruptions.load(Relaxed), 0);
}

#[test]
fn a_socket_read_with_a_timeout_is_never_interrupted() {
    let (mut socket, peer) = UnixStream::pair().unwrap();
    socket.set_read_timeout(Some(ms(2))).unwrap();
    assert_never_interrupted(move || {
        let _open = &peer;
        socket.read(&mut [0]).unwrap_err().kind() == ErrorKind::Interrupted
    });
}

#[test]
fn poll_is_never_interrupted_whether_it_waits_or_spins() {
    for timeout in [1_000, 1, 0] {
        // SAFETY: the set of descriptors is empty.
        assert_never_interrupted(move || unsafe { libc::poll(ptr::null_mut(), 0, timeout) } != 0);
    }
}

#[test]
fn the_applications_signal_handlers_are_neither_replaced_nor_called() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count(_: libc::c_int) {
        CALLS.fetch_add(1, Relaxed);
    }
    isolated(|| {
        let handler = count as *const () as libc::sighandler_t;
        // SAFETY: the handler only adds to an atomic.
        let handle = |signal| unsafe { libc::signal(signal, handler) };
        let subject = Subject::start("spinner", spin);

        // The application takes its signals after the inspector has chosen one, and before.
        capture_often(&subject, "own::spin", 1);
        let signals = || [libc::SIGURG].into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
        signals()
            .filter(|&signal| signal != libc::SIGRTMIN())
            .for_each(|signal| _ = handle(signal));
        capture_often(&subject, "own::spin", 5);
        assert_eq!(signals().filter(|&signal| handle(signal) != handler).count(), 1);

        let diagnosis = Inspector::new().thread(subject.id, None, &|| true);
        assert!(diagnosis.no_stack().unwrap().contains("handles every signal"), "{diagnosis}");
        assert_eq!(CALLS.load(Relaxed), 0);
    });
}

#[test]
fn a_thread_with_almost_no_stack_left_survives() {
    #[inline(never)]
    fn descend_to(floor: usize, running: &Running) {
        let here = 0_u8;
        if ptr::from_ref(&here).addr() > floor {
            descend_to(floor, running)
        } else {
            spin(running)
        }
        black_box(&here);
    }
    isolated(|| {
        let subject = Subject::start("deep", |running| {
            let (mut lowest, mut size) = (ptr::null_mut(), 0);
            // SAFETY: each pointer is to a live local, and the first call fills `attributes`.
            unsafe {
                let mut attributes = std::mem::zeroed();
                libc::pthread_getattr_np(libc::pthread_self(), &mut attributes);
                libc::pthread_attr_getstack(&attributes, &mut lowest, &mut size);
            }
            // Less than the kernel needs to deliver a signal.
            descend_to(lowest.addr() + 600, running);
        });
        capture_often(&subject, "own::spin", 5);
    });
}

#[test]
fn a_thread_that_is_already_on_its_signal_stack_survives() {
    extern "C" fn spin_in_handler(_: libc::c_int) {
        loop {
            std::hint::spin_loop();
        }
    }
    isolated(|| {
        // SAFETY: the action is a live local, and the signal goes to the calling thread.
        let subject = Subject::start("handling", |_| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = spin_in_handler as *const () as libc::sighandler_t;
            action.sa_flags = libc::SA_ONSTACK;
            libc::sigaction(libc::SIGUSR1, &action, ptr::null_mut());
            libc::raise(libc::SIGUSR1);
        });
        capture_often(&subject, "spin_in_handler", 5);
    });
}

#[test]
fn a_tight_io_uring_loop_is_never_interrupted() {
    const WAIT_WITH_TIMEOUT: u32 = 0b1001;
    isolated(|| {
        // SAFETY: the parameters are 120 zero bytes, and the ring's mapping is never touched.
        let ring = unsafe {
            let ring = libc::syscall(libc::SYS_io_uring_setup, 4, [0_u64; 15].as_mut_ptr());
            libc::mmap(ptr::null_mut(), 4096, libc::PROT_READ, libc::MAP_SHARED, ring as _, 0);
            ring
        };
        // Where io_uring is forbidden, as in Docker, each call fails at once and not with `EINTR`.
        assert_never_interrupted(move || {
            let one_nanosecond = [0_u64, 1];
            let wait = [0, 0, one_nanosecond.as_ptr().expose_provenance()];
            // Time in user space, without which the thread could not be asked at all.
            let started = std::time::Instant::now();
            while started.elapsed() < ms(1) / 100 {}
            // SAFETY: `wait` is an `io_uring_getevents_arg` that points to a live local.
            unsafe {
                let (wait, size) = (wait.as_ptr(), size_of_val(&wait));
                libc::syscall(libc::SYS_io_uring_enter, ring, 0, 1, WAIT_WITH_TIMEOUT, wait, size);
            }
            std::io::Error::last_os_error().kind() == ErrorKind::Interrupted
        });
    });
}
