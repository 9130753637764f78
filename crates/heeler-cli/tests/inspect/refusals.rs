//! What an ordinary user may inspect, and the errors for the rest.

use std::path::Path;
use std::process::{Command, Output};

use rustix::process::{Pid, WaitId, WaitIdOptions, geteuid, waitid};
use testkit::child::Process;
use testkit::wait_until;

use crate::*;

/// Runs `program` as nobody if the tests run as root, and otherwise as their own user.
fn unprivileged(program: &Path) -> Command {
    let mut command = Command::new("setpriv");
    if geteuid().is_root() {
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
    }
    // The directories above it may be closed to that user.
    command.current_dir(program.parent().unwrap());
    command.arg(Path::new(".").join(program.file_name().unwrap()));
    command
}

#[track_caller]
fn assert_refused(output: Output, status: i32, message: &str) {
    assert!(String::from_utf8_lossy(&output.stderr).contains(message), "{output:?}");
    assert!(output.status.code() == Some(status) && output.stdout.is_empty(), "{output:?}");
}

#[test]
fn an_ordinary_user_gets_the_stacks_of_their_own_processes() {
    for (mode, function) in [("lock", "take_ledger"), ("spin", "spin_for_ever")] {
        let job = Process::spawn(unprivileged(&C).arg(mode));
        wait_until(function, || {
            let output = run(unprivileged(HEELER.as_ref()), job.id(), &["--attach"]);
            String::from_utf8_lossy(&output.stdout).contains(function)
        });
    }
}

#[test]
fn a_process_that_is_not_ours_to_read_is_refused() {
    let job = start(&*AWKWARD, &["private"]);
    job.wait_for_text("ready");
    let output = run(unprivileged(HEELER.as_ref()), job.id(), &[]);
    assert_refused(output, 1, &format!("heeler: not permitted to inspect process {}", job.id()));
}

#[test]
fn a_process_that_is_gone_is_refused() {
    // It is reaped only afterwards, so that its id cannot pass to another process.
    let mut child = Command::new("true").spawn().unwrap();
    let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(Pid::from_child(&child)), exited).unwrap();
    // The second is above any id that Linux gives out.
    for pid in [child.id(), i32::MAX.cast_unsigned()] {
        let message = format!("heeler: there is no running process with id {pid}\n");
        assert_refused(run(Command::new(HEELER), pid, &["--json"]), 1, &message);
    }
    child.wait().unwrap();
}

#[test]
fn an_absurd_id_is_refused() {
    for pid in ["0", "-1", "4294967297", "1.5", "self", "../1", ""] {
        let message = format!("invalid value '{pid}' for '<PID>'");
        assert_refused(run(Command::new(HEELER), pid, &[]), 2, &message);
    }
}

#[test]
fn a_proc_of_another_pid_namespace_is_refused() {
    // There, an id in /proc and the same id in a system call are different processes.
    let job = start(&*C, &["lock"]);
    let mut heeler = Command::new("unshare");
    heeler.args(["--map-root-user", "--pid", "--fork", HEELER]);
    assert_refused(run(heeler, job.id(), &[]), 1, "no /proc is mounted for this PID namespace");
}
