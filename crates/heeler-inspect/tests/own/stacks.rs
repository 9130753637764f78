//! What a stack holds, and what is said when there is none.

use std::hint::black_box;
use std::{mem, ptr, thread};

use heeler_inspect::{Cause, Frame, Inspector, ThreadId, abort_thread};
use testkit::wait_for;

use crate::{Running, Subject, isolated, names, park, spin};

#[test]
fn the_calling_threads_stack_starts_at_the_caller_and_keeps_its_outer_frames() {
    let frames = Inspector::new().stack(ThreadId::current()).unwrap();
    let line = line!() - 1;
    assert!(names(&frames[..1], "the_calling_threads_stack"), "{frames:#?}");
    assert!(names(&frames, "thread_start"), "{frames:#?}");
    if cfg!(debug_assertions) {
        assert!(frames[0].file().unwrap().ends_with("own/stacks.rs"));
        assert_eq!(frames[0].line(), Some(line));
    }
}

#[test]
fn a_diagnosis_leaves_out_the_runtimes_start_up() {
    let diagnosis = Subject::start("parked", park).blocked_in("own::park");
    let outermost = diagnosis.frames().last().and_then(Frame::function).unwrap();
    assert!(outermost.starts_with("own::"), "{diagnosis}");
    assert!(!diagnosis.is_stack_partial());
}

#[inline(never)]
fn descend(depth: u32, running: &Running) {
    if depth == 0 {
        park(running)
    } else {
        descend(depth - 1, running)
    }
    black_box(depth);
}

#[test]
fn deep_recursion_is_cut_and_folded() {
    let diagnosis =
        Subject::start("deep", |running| descend(5_000, running)).blocked_in("own::park");
    assert!(diagnosis.is_stack_partial() && diagnosis.frames().len() < 600);
    let details = diagnosis.details().to_string();
    assert!(details.lines().count() < 20 && details.contains(" times)"), "{details}");
    assert!(details.ends_with("the outer frames are unknown\n"), "{details}");
}

#[test]
fn the_stack_of_a_thread_that_resumed_is_dropped() {
    let subject = Subject::start("parked", park);
    let diagnosis = Inspector::new().thread(subject.id, None, &|| false);
    assert!(diagnosis.frames().is_empty());
    assert_eq!(diagnosis.no_stack(), Some("the thread resumed before it could be inspected"));
}

fn mask_every_signal() {
    // SAFETY: the set is a live local.
    unsafe {
        let mut all = mem::zeroed();
        libc::sigfillset(&mut all);
        assert_eq!(libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut()), 0);
    }
}

#[test]
fn masked_signals_hide_only_a_running_threads_stack() {
    let masked = |then: fn(&Running)| {
        Subject::start("masked", move |running| {
            mask_every_signal();
            then(running);
        })
    };
    masked(park).blocked_in("own::park");
    let diagnosis =
        masked(spin).diagnose_until(|it| it.no_stack().is_some_and(|why| why.contains("masked")));
    assert!(matches!(diagnosis.cause(), Cause::Busy | Cause::Starved), "{diagnosis}");
}

#[test]
fn a_process_that_is_not_dumpable_still_gets_causes_and_running_stacks() {
    isolated(|| {
        // SAFETY: neither call takes a pointer. Root, which may read anything, becomes nobody.
        unsafe {
            libc::setuid(65_534);
            assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, 0), 0);
        }
        let diagnosis =
            Subject::start("parked", park).diagnose_until(|it| it.cause() == Cause::Blocked);
        assert!(diagnosis.no_stack().unwrap().contains("not dumpable"), "{diagnosis}");
        Subject::start("spinner", spin).diagnose_until(|it| names(it.frames(), "own::spin"));
    });
}

#[test]
fn several_inspectors_can_look_at_the_same_threads_at_once() {
    let subjects =
        [(Subject::start("a", spin), "own::spin"), (Subject::start("b", park), "own::park")];
    thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| {
                let mut inspector = Inspector::new();
                for turn in 0..20 {
                    let ((subject, own), (_, other)) =
                        (&subjects[turn % 2], &subjects[1 - turn % 2]);
                    wait_for("a stack", || {
                        let frames = inspector.stack(subject.id)?;
                        assert!(!names(&frames, other), "{frames:#?}");
                        names(&frames, own).then_some(())
                    });
                }
            });
        }
    });
}

#[test]
fn the_abort_signal_goes_to_the_chosen_thread() {
    extern "C" fn announce(_: libc::c_int) {
        println!("aborted in {:?}", thread::current().name());
    }
    let mut child = testkit::child::in_child(|| {
        let subject = Subject::start("chosen", park);
        subject.blocked_in("own::park");
        // SAFETY: the handler interrupts a parked thread, which holds no lock.
        unsafe { libc::signal(libc::SIGABRT, announce as *const () as libc::sighandler_t) };
        abort_thread(subject.id);
        thread::sleep(testkit::PATIENCE);
    });
    child.wait_for_text("aborted in Some(\"chosen\")");
    assert!(child.is_running());
}
