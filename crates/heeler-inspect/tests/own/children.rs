//! The same hostile threads, in a child process.

use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;

use heeler_inspect::{Diagnosis, Error, Inspector};
use testkit::child::{Process, in_child};
use testkit::{ms, wait_for, wait_until};

use crate::harmless::panic_and_allocate;
use crate::held_locks::hold_loader;
use crate::{Subject, names, park};

/// How many of the threads are in `function`.
fn count(diagnosis: &Diagnosis, function: &str) -> usize {
    let others = diagnosis.threads().iter().filter(|group| names(group.frames(), function));
    let others: usize = others.map(|group| group.members().len()).sum();
    others + usize::from(names(diagnosis.frames(), function))
}

#[test]
fn threads_that_panic_and_allocate_survive_being_attached_to() {
    static ROUNDS: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];
    let mut child = in_child(|| {
        for rounds in &ROUNDS {
            thread::spawn(move || {
                loop {
                    panic_and_allocate();
                    rounds.fetch_add(1, Relaxed);
                }
            });
        }
        loop {
            let before = ROUNDS.each_ref().map(|rounds| rounds.load(Relaxed));
            thread::sleep(ms(50));
            if ROUNDS.iter().zip(before).all(|(rounds, before)| rounds.load(Relaxed) != before) {
                println!("both went on");
            }
        }
    });
    let (mut inspector, mut captures) = (Inspector::new(), 0);
    while captures < 60 {
        captures += wait_for("a stack", || {
            let diagnosis = inspector.processes(&[child.id()], true).unwrap();
            Some(count(&diagnosis, "panic_and_allocate")).filter(|&count| count > 0)
        });
    }
    let printed = child.stdout().len();
    wait_until("the threads to go on", || child.stdout().len() > printed);
    assert!(child.is_running());
}

#[test]
fn a_thread_that_holds_the_loaders_lock_and_stderrs_is_named() {
    let child = in_child(|| {
        let _holder = Subject::start("holder", |running| {
            hold_loader(&|| {
                let mut stderr = io::stderr().lock();
                writeln!(stderr, "holding").unwrap();
                park(running);
            });
        });
        thread::sleep(testkit::PATIENCE);
    });
    child.wait_for_text("holding");
    wait_until("the holder's stack", || {
        count(&Inspector::new().processes(&[child.id()], false).unwrap(), "dl_iterate_phdr") == 1
    });
}

#[test]
fn in_a_tree_the_parent_that_waits_is_not_blamed_and_names_its_child() {
    // `cat` ends when the pipe to it is closed, with the shell's handle.
    let mut shell = Command::new("sh");
    let shell = Process::spawn(shell.args(["-c", "cat; true"]).stdin(Stdio::piped()));
    let mut inspector = Inspector::new();
    let cat = wait_for("the shell to name its child", || {
        let diagnosis = inspector.processes(&[shell.id()], false).unwrap();
        let rest = diagnosis.summary().strip_prefix("blocked waiting for a child process, pid ")?;
        rest.split(' ').next()?.parse::<u32>().ok()
    });
    let diagnosis = wait_for("cat to read", || {
        let diagnosis = inspector.processes(&[shell.id(), cat], false).unwrap();
        diagnosis.summary().contains(" from a pipe").then_some(diagnosis)
    });
    assert_eq!(diagnosis.stuck_thread().unwrap().pid(), cat);
    assert!(diagnosis.to_string().contains(&format!("also \"sh\" (pid {})", shell.id())));
    assert!(matches!(inspector.processes(&[], false), Err(Error::NoProcess)));
}
