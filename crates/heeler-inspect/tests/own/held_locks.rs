//! The stuck thread holds a lock that a careless inspector would need.

use std::ffi::{CString, c_int, c_void};
use std::process::Command;
use std::sync::Mutex;
use std::{fs, io, ptr};

use crate::{Running, Subject, isolated, names, park, spin};

/// Checks a thread that holds a lock and sleeps, then one that holds it and spins. The inspector
/// is first used while the lock is held.
fn assert_named_while_holding(hold: fn(&dyn Fn()), holder: &str) {
    let wait: fn(&Running) = match testkit::child::role().as_deref() {
        Some("asleep") => park,
        Some(_) => spin,
        None => {
            for role in ["asleep", "running"] {
                let mut child =
                    testkit::child::Process::spawn(&mut testkit::child::this_test_as(role));
                assert!(child.wait().success());
            }
            return;
        }
    };
    let (holding, is_holding) = std::sync::mpsc::sync_channel(1);
    let subject = Subject::start("holder", move |running| {
        hold(&|| {
            holding.send(()).unwrap();
            wait(running);
        });
    });
    is_holding.recv().unwrap();
    subject.diagnose_until(|it| names(it.frames(), holder));
    leave();
}

/// Exits without the handlers that would wait for the held lock.
fn leave() -> ! {
    // SAFETY: it takes no pointer.
    unsafe { libc::_exit(0) }
}

pub fn hold_loader(mut wait: &dyn Fn()) {
    extern "C" fn visit(_: *mut libc::dl_phdr_info, _: usize, wait: *mut c_void) -> c_int {
        // SAFETY: it is the pointer passed below.
        (unsafe { *wait.cast::<&dyn Fn()>() })();
        1
    }
    // SAFETY: `wait` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), ptr::from_mut(&mut wait).cast()) };
}

#[test]
fn inside_the_loaders_iteration() {
    assert_named_while_holding(hold_loader, "dl_iterate_phdr");
}

#[test]
fn holding_stderr_and_a_logger() {
    static LOGGER: Mutex<()> = Mutex::new(());
    #[inline(never)]
    fn log_slowly(wait: &dyn Fn()) {
        let _held = (LOGGER.lock(), io::stderr().lock());
        wait();
    }
    assert_named_while_holding(log_slowly, "log_slowly");
}

#[test]
fn inside_a_librarys_constructor() {
    // It first spins until the file that it was loaded from is removed, then sleeps.
    const SOURCE: &str = r#"
        #include <unistd.h>
        __attribute__((constructor)) void start_plugin(void) {
            unlink(DIRECTORY "/plugin.c");
            while (access(DIRECTORY "/plugin.so", F_OK) == 0) {}
            for (;;) pause();
        }"#;
    isolated(|| {
        let directory = tempfile::tempdir().unwrap();
        let (source, library) =
            (directory.path().join("plugin.c"), directory.path().join("plugin.so"));
        fs::write(&source, SOURCE).unwrap();
        let mut compile = Command::new("cc");
        compile
            .arg(format!("-DDIRECTORY={:?}", directory.path()))
            .args(["-shared", "-fPIC", "-O2"]);
        assert!(compile.arg(&source).arg("-o").arg(&library).status().unwrap().success());

        let path = CString::new(library.to_str().unwrap()).unwrap();
        let subject = Subject::start("loader", move |_| {
            // SAFETY: the path is a live C string.
            _ = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }
        });
        testkit::wait_until("the constructor to start", || !source.exists());
        subject.diagnose_until(|it| {
            names(it.frames(), "start_plugin") && names(it.frames(), "dlopen")
        });

        // The library's file is gone now, and the walk must still pass through it.
        fs::remove_file(&library).unwrap();
        let diagnosis = subject.diagnose_until(|it| it.summary().contains("(pause)"));
        assert!(names(diagnosis.frames(), "dlopen"), "{diagnosis}");
        drop(directory);
        leave();
    });
}
