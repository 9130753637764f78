//! Inspecting threads of the test's own process, and of copies of it.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
// The subjects do what hostile programs do: raw system calls, signal masks, the dynamic loader.
#![allow(unsafe_code)]

mod causes;
mod children;
mod harmless;
mod held_locks;
mod report;
mod stacks;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use heeler_inspect::{Cause, Diagnosis, Frame, Inspector, ThreadId};
use testkit::wait_for;

/// A thread that is told to stop when this is dropped. One that is blocked for good stays behind.
struct Subject {
    id: ThreadId,
    running: Running,
}

#[derive(Clone)]
struct Running(Arc<AtomicBool>);

impl Running {
    fn get(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Subject {
    fn start(name: &str, body: impl FnOnce(&Running) + Send + 'static) -> Self {
        let running = Running(Arc::new(AtomicBool::new(true)));
        let (theirs, (send, receive)) = (running.clone(), mpsc::channel());
        let body = move || {
            send.send(ThreadId::current()).unwrap();
            body(&theirs);
        };
        thread::Builder::new().name(name.to_owned()).spawn(body).unwrap();
        Self { id: receive.recv().unwrap(), running }
    }

    /// Diagnoses the thread until the result is `wanted`: the thread may not have reached its
    /// place yet, and on a loaded machine a busy thread is starved at times.
    #[track_caller]
    fn diagnose_until(&self, wanted: impl Fn(&Diagnosis) -> bool) -> Diagnosis {
        let mut inspector = Inspector::new();
        wait_for("the expected diagnosis", || {
            let diagnosis = inspector.thread(self.id, None, &|| true);
            println!("{diagnosis}");
            wanted(&diagnosis).then_some(diagnosis)
        })
    }

    #[track_caller]
    fn blocked_in(&self, function: &str) -> Diagnosis {
        self.diagnose_until(|it| it.cause() == Cause::Blocked && names(it.frames(), function))
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        self.running.0.store(false, Ordering::Relaxed);
    }
}

fn names(frames: &[Frame], function: &str) -> bool {
    frames.iter().filter_map(Frame::function).any(|name| name.contains(function))
}

#[inline(never)]
fn spin(running: &Running) {
    while running.get() {
        std::hint::spin_loop();
    }
}

#[inline(never)]
fn park(running: &Running) {
    while running.get() {
        thread::park();
    }
}

/// Runs a test that changes the whole process in a process of its own.
#[track_caller]
fn isolated(body: impl FnOnce()) {
    let mut child = testkit::child::in_child(body);
    assert!(child.wait().success());
}

#[track_caller]
fn assert_starts(diagnosis: &Diagnosis, start: &str) {
    assert!(diagnosis.summary().starts_with(start), "expected {start:?} in\n{diagnosis}");
}
