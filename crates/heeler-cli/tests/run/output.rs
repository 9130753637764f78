//! The job's output: as a beat, and on its way through us.

use std::fs::{self, File};
use std::io::Read;
use std::process::Stdio;

use testkit::child::Process;
use testkit::redis::Server;
use testkit::{wait_for, wait_until};

use crate::lab::*;

#[test]
fn a_healthy_program_that_buffers_when_piped_is_not_taken_for_stalled() {
    let python = "import time\nfor _ in range(26): print('tick'); time.sleep(0.1)";
    let jobs: [&[&str]; 2] = [&[&C_JOB, "tick"], &["python3", "-c", python]];
    let lab = Lab::new();
    let mut piped = lab.start("--beat output --grace 2s --no-pty", jobs[0]);
    for mut heeler in jobs.map(|job| lab.start("--beat output --grace 2s", job)) {
        assert_eq!(status(&mut heeler), 0);
        assert_eq!((heeler.stdout().lines().count(), heeler.stderr()), (26, String::new()));
    }
    assert_eq!(status(&mut piped), 124, "without a terminal, the same program does look stalled");
}

#[test]
fn only_matching_lines_are_progress() {
    let lab = Lab::new();
    let script = "echo done 1; while :; do echo retrying, not done; sleep 0.02; done";
    let mut heeler = lab.shell("--beat output:^done --grace 300ms --start-grace 30s", script);
    assert_eq!(status(&mut heeler), 124);
    assert_mentions(&lab.event("stall")["output"], "retrying");
    assert!(!heeler.stderr().contains("no line matched"));
}

#[test]
fn a_pattern_that_has_never_matched_is_pointed_out() {
    let lab = Lab::new();
    let script = "echo INFO done; sleep 300";
    assert_eq!(status(&mut lab.shell("--beat output:^done --grace 2s", script)), 124);
    assert_mentions(&lab.event("stall")["summary"], "no line matched");
}

#[test]
fn output_lost_to_a_full_disk_is_no_success() {
    let lab = Lab::new();
    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = lab.heeler("--max-runtime 1m -- echo backup").stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(125));
    assert_mentions(&lab.event("failed")["detail"], "stdout could not be written");
}

#[test]
fn a_job_that_logs_to_stderr_is_alive() {
    let script = "for n in $(seq 25); do echo done >&2; sleep 0.1; done";
    assert_eq!(status(&mut Lab::new().shell("--beat output:^done --grace 2s", script)), 0);
}

#[test]
fn bytes_arrive_as_written_and_the_streams_stay_apart() {
    let lab = Lab::new();
    let bytes: Vec<u8> = (0..=255).cycle().take(1_000_003).collect();
    fs::write(lab.path("bytes"), &bytes).unwrap();
    for options in ["--beat output", "--beat output:x --no-pty", "--beat file"] {
        let job = ["--grace", "1m", "--", "sh", "-c", "cat bytes; printf 'a\\r\\nb' >&2"];
        let output = lab.heeler(options).args(job).output().unwrap();
        assert!(output.stdout == bytes, "{options}");
        assert_eq!(output.stderr, b"a\r\nb");
    }
}

#[test]
fn two_streams_into_one_log_keep_their_order() {
    let lab = Lab::new();
    let log = File::create(lab.path("log")).unwrap();
    let job = ["--", "sh", "-c", "for n in $(seq 500); do echo out; echo err >&2; done"];
    let mut command = lab.heeler("--max-runtime 1m");
    command.args(job).stdout(log.try_clone().unwrap()).stderr(log).status().unwrap();
    assert_eq!(lab.lines("log"), ["out", "err"].repeat(500));
}

#[test]
fn no_pager_waits_for_a_key() {
    let script = "test -t 1 && git -c core.pager='sleep 300' --paginate var GIT_EDITOR";
    let lab = Lab::new();
    let mut command = lab.heeler("--beat output --grace 10s");
    let mut heeler = Process::spawn(command.args(["sh", "-c", script]).env("GIT_EDITOR", "ed"));
    assert_eq!((status(&mut heeler), heeler.stdout()), (0, "ed\n".to_owned()));
}

#[test]
fn a_slow_reader_loses_nothing() {
    let lab = Lab::new();
    let mut command = lab.heeler("--beat output --grace 1m --no-pty -- head -c 100000 /dev/zero");
    let heeler = command.stdout(Stdio::piped()).spawn().unwrap();
    lab.event("exited");
    assert_eq!(heeler.wait_with_output().unwrap().stdout.len(), 100_000);
}

#[test]
fn a_reader_that_stops_holds_up_no_timer() {
    let lab = Lab::new();
    let mut command = lab.heeler("--beat output --grace 300ms --start-grace 30s -- yes");
    let mut heeler = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let _unread = heeler.stdout.take();
    assert_eq!(wait_for("the exit", || heeler.try_wait().unwrap()).code(), Some(124));
    assert_mentions(&lab.event("stall")["summary"], "output is not being read");
    heeler.wait().unwrap();
}

#[test]
fn memory_stays_flat_and_the_lock_is_kept_while_our_output_is_unread_and_then_closed() {
    let (lab, store) = (Lab::new(), Server::start());
    let options = format!("--beat output --grace 1m --lock a --lease 3s --store {}", store.url());
    let script =
        "head -c 100000000 /dev/zero; echo > written; until [ -e finish ]; do sleep 0.02; done";
    let mut command = lab.heeler(&options);
    command.args(["--max-runtime", "2m", "sh", "-c", script]);
    let mut heeler = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let pid = heeler.id();
    let peak_kib = || {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    lab.event("started");
    let before = peak_kib();

    let mut rival = lab.start(&format!("--lock a --wait 4s --store {}", store.url()), &["true"]);
    assert_eq!(status(&mut rival), 75, "the lease was renewed");
    assert!(!lab.has("written"));
    drop(heeler.stdout.take());
    wait_until("all to be written", || lab.has("written"));
    assert!(peak_kib() < before + 8 * 1024);

    lab.touch("finish");
    let mut words = String::new();
    heeler.stderr.take().unwrap().read_to_string(&mut words).unwrap();
    assert!(heeler.wait().unwrap().success());
    assert_mentions(words, "bytes that were dropped");
}
