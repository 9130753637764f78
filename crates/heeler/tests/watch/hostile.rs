//! The stuck thread holds something that a report or a kill would usually need.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CString, c_char, c_void};
use std::io::Write;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use heeler::Watchdog;
use testkit::child::{Process, in_child, role, this_test_as};
use testkit::ms;

use crate::hang_for_ever;
use crate::kill::{assert_aborts, doomed, killing_after};

/// Stands for an allocator whose one lock is held by a stuck thread.
struct Lockable(AtomicBool);

#[global_allocator]
static ALLOCATOR: Lockable = Lockable(AtomicBool::new(false));

impl Lockable {
    fn wait(&self) {
        while self.0.load(Relaxed) {
            std::thread::sleep(ms(1000));
        }
    }
}

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Lockable {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.wait();
        // SAFETY: the caller's promises hold for `System` too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.wait();
        // SAFETY: `pointer` came from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn as_worker(dog: &Watchdog, work: impl FnOnce()) {
    let _watch = dog.watch_builder("worker").group("workers").thread().unwrap();
    work();
}

/// Checks that the stall's stack came before the kill, and that the kill came.
#[track_caller]
fn assert_named_then_killed(mut child: Process, function: &str) {
    assert_aborts(&mut child);
    let stderr = child.stderr();
    let (before, _) = stderr.split_once("heeler: kill: \"worker\"").unwrap();
    assert!(before.contains(function));
}

#[test]
fn holding_the_lock_on_stderr() {
    let child = in_child(|| {
        as_worker(&doomed(killing_after(2000)).start().unwrap(), || {
            let _held = (std::io::stderr().lock(), std::io::stdout().lock());
            hang_for_ever()
        });
    });
    assert_named_then_killed(child, "hang_for_ever");
}

#[cfg(feature = "tracing")]
#[test]
fn holding_the_loggers_lock() {
    static LOGGER: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let child = in_child(|| {
        let locked_stdout = || (drop(LOGGER.lock()), std::io::stdout()).1;
        tracing_subscriber::fmt().with_writer(locked_stdout).init();
        let dog = doomed(killing_after(2000)).log(heeler::Log::Tracing).start().unwrap();
        dog.emit(heeler::Event::new(heeler::EventKind::Warning, "early"));
        dog.flush(testkit::PATIENCE);
        as_worker(&dog, || {
            let _held = LOGGER.lock();
            hang_for_ever()
        });
    });
    child
        .wait_for_text("WARN heeler: heeler: warning: \"early\" event=\"warning\" watch=\"early\"");
    assert_named_then_killed(child, "hang_for_ever");
}

#[test]
fn holding_the_loaders_lock() {
    unsafe extern "C" {
        fn dlopen(path: *const c_char, flags: i32) -> *mut c_void;
    }
    if let Some(library) = role() {
        let path = CString::new(library).unwrap();
        let dog = doomed(killing_after(2000)).on_event(|event| println!("heard {}", event.kind()));
        as_worker(&dog.start().unwrap(), || {
            // SAFETY: the path is a C string, and the library only sleeps.
            assert!(!unsafe { dlopen(path.as_ptr(), 1) }.is_null())
        });
    }
    let directory = tempfile::tempdir().unwrap();
    let [source, library] = ["slow.c", "slow.so"].map(|name| directory.path().join(name));
    let code = "#include <unistd.h>\n__attribute__((constructor)) void slow_plugin(void) { for (;;) pause(); }";
    std::fs::write(&source, code).unwrap();
    let built =
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status();
    assert!(built.unwrap().success());
    let child = Process::spawn(&mut this_test_as(library.to_str().unwrap()));
    child.wait_for_text("heard stall");
    assert_named_then_killed(child, "slow_plugin");
}

#[test]
fn holding_the_allocators_lock() {
    let mut child = in_child(|| {
        let dog = doomed(killing_after(400)).flush_timeout(ms(200)).start().unwrap();
        as_worker(&dog, || {
            assert_eq!(dog.health().starting, 0);
            std::thread::sleep(ms(50));
            ALLOCATOR.0.store(true, Relaxed);
            loop {
                std::thread::sleep(ms(1000));
            }
        });
    });
    assert_aborts(&mut child);
}

#[test]
fn writing_to_a_full_stderr_pipe() {
    if role().is_some() {
        as_worker(&doomed(killing_after(400)).flush_timeout(ms(200)).start().unwrap(), || {
            loop {
                std::io::stderr().write_all(&[b'x'; 4096]).unwrap();
            }
        });
    }
    let (_unread, stderr) = std::io::pipe().unwrap();
    assert_aborts(&mut Process::spawn_with_stderr(&mut this_test_as("child"), stderr.into()));
}
