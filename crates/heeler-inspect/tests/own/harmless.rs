//! Looking does no harm.

use std::hint::black_box;
use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{panic, ptr};

use heeler_inspect::Inspector;
use testkit::{ms, wait_for};

use crate::{Subject, isolated, names, spin};

fn capture_often(subject: &Subject, function: &str, times: u32) {
    let mut inspector = Inspector::new();
    for _ in 0..times {
        wait_for("a stack", || inspector.stack(subject.id).filter(|it| names(it, function)));
    }
}

#[inline(never)]
fn panic_and_allocate() {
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
