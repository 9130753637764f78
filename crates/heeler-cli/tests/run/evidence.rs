//! Where and why a job is stuck.

use std::io::Write;

use serde_json::Value;
use testkit::child::Process;
use testkit::http::Recorder;
use testkit::wait_for;

use crate::lab::*;

const WATCHED: &str = "--beat output --grace 300ms --start-grace 30s";
const WATCHED_JVM: &str = "--beat output --grace 2s --start-grace 30s";

fn stall_of(job: &[&str]) -> Value {
    let lab = Lab::new();
    let mut heeler = lab.start(WATCHED, job);
    assert_eq!(status(&mut heeler), 124);
    let stall = lab.event("stall");
    assert_mentions(heeler.stderr(), stall["summary"].as_str().unwrap());
    stall
}

#[test]
fn a_socket_read_names_its_function_and_its_peer() {
    let (_server, port) = silent_server();
    for job in [&*C_JOB, &*RUST_JOB] {
        // The shell that only waits for it must not get the blame.
        let stall = stall_of(&["sh", "-c", &format!("{job} socket {port}; true")]);
        assert_eq!(stall["cause"], "blocked");
        assert_mentions(&stall["summary"], &format!("127.0.0.1:{port}"));
        assert_mentions(&stall["frames"], "read_reply");
    }
}

#[test]
fn a_wait_for_a_lock_names_its_function() {
    for job in [&*C_JOB, &*RUST_JOB] {
        let stall = stall_of(&[job, "lock"]);
        assert_eq!(stall["cause"], "blocked");
        assert_mentions(&stall["summary"], "waiting on a lock");
        assert_mentions(&stall["frames"], "take_ledger");
    }
}

#[test]
fn a_spin_names_its_function() {
    for job in [&*C_JOB, &*RUST_JOB] {
        // On a loaded machine, a spinning job may truly be starved.
        let stall = wait_for("a free CPU", || {
            Some(stall_of(&[job, "spin"])).filter(|stall| stall["cause"] != "starved")
        });
        assert_eq!(stall["cause"], "busy");
        assert_mentions(&stall["frames"], "spin_for_ever");
    }
}

#[test]
fn a_job_that_gets_too_little_cpu_is_starved() {
    let cpu = rustix::thread::sched_getcpu().to_string();
    for job in [&*C_JOB, &*RUST_JOB] {
        let spinner = ["taskset", "-c", &cpu, job, "spin"];
        let lab = Lab::new();
        let rival = ["taskset", "-c", &cpu, &RUST_JOB, "spin"];
        let rivals = [(); 6].map(|()| Process::spawn(&mut lab.program(&rival)));
        rivals.iter().for_each(|rival| rival.wait_for_text("ready"));
        assert_eq!(stall_of(&spinner)["cause"], "starved");
    }
}

#[test]
fn a_report_interrupts_no_system_call_and_stops_nothing() {
    for mode in ["timed-read", "poll", "tight-poll"] {
        let (lab, (server, port)) = (Lab::new(), silent_server());
        let mut heeler = lab.start(&format!("{WATCHED} --on-stall report"), &[&C_JOB, mode, &port]);
        lab.event("stall");
        server.accept().unwrap().0.write_all(b"!").unwrap();
        assert_eq!(status(&mut heeler), 0, "{mode}");
    }
}

#[test]
fn never_starting_reads_differently_from_stalling() {
    let lab = Lab::new();
    let mut heeler = lab.start("--beat output --grace 1h --start-grace 100ms", &["sleep", "300"]);
    assert_eq!(status(&mut heeler), 124);
    assert_mentions(heeler.stderr(), r#"stall: "sleep" never started"#);

    let mut heeler = lab.shell(&format!("{WATCHED} --name import"), "echo row 7; sleep 300");
    assert_eq!(status(&mut heeler), 124);
    assert_mentions(heeler.stderr(), "| row 7\nheeler: stall: \"import\" has made no progress");
    assert!(!heeler.stderr().contains("last beat at"), "that would be a place in heeler");
    assert_eq!(lab.events("stall")[1]["output"], "row 7");
}

#[test]
fn the_alert_for_a_hung_jvm_names_the_java_method() {
    let (hook, (_server, port)) = (Recorder::start(), silent_server());
    let options = format!("{WATCHED_JVM} --alert webhook={}", hook.url("/"));
    // A shell in between, which SIGQUIT would kill.
    let script = format!("trap 'touch quit' QUIT; java -cp {} Poller {port}; true", *JAVA_CLASSES);
    let lab = Lab::new();
    let mut heeler = lab.shell(&options, &script);

    assert_eq!(status(&mut heeler), 124);
    let alert = hook.wait_for_event("stall");
    assert_mentions(&alert["summary"], "in Poller.fetchOrders(Poller.java:9)");
    assert_mentions(&alert["notes"], "Full thread dump");
    assert!(!alert["threads"].to_string().contains("VM Thread"), "idle threads bury the dump");
    assert_eq!(heeler.stdout(), "polled\n");
    assert!(!lab.has("quit"));
}

#[test]
fn a_deadlock_in_a_jvm_is_called_one() {
    let lab = Lab::new();
    let mut heeler = lab.start(WATCHED_JVM, &["java", "-cp", &JAVA_CLASSES, "Poller", "deadlock"]);
    assert_eq!(status(&mut heeler), 124);
    for thread in ["poller", "refunds"] {
        let phrase = format!("Java thread {thread:?} deadlocked in Poller.transfer");
        assert_mentions(lab.event("stall")["summary"].as_str().unwrap(), &phrase);
    }
}

#[test]
fn a_dump_neither_kills_a_jvm_nor_counts_as_its_beat() {
    let (_server, port) = silent_server();
    let cases = [
        ("-Xrs", "Poller.fetchOrders"),
        ("-XX:+DisableAttachMechanism", "Poller.fetchOrders"),
        ("-Xrs -XX:+DisableAttachMechanism", "SIGQUIT could kill it"),
    ];
    let runs = cases.map(|(flags, expected)| {
        let lab = Lab::new();
        let script = format!("exec java {flags} -cp {} Poller {port}", *JAVA_CLASSES);
        (lab.shell(&format!("{WATCHED_JVM} --on-stall report"), &script), lab, expected)
    });
    for (mut heeler, lab, expected) in runs {
        assert_mentions(&lab.event("stall")["notes"], expected);
        heeler.signal(rustix::process::Signal::TERM);
        assert_eq!(status(&mut heeler), 143);
        assert_eq!(lab.events("recovered").len(), 0);
    }
}

#[test]
fn a_jvm_whose_polling_thread_dies_gets_one_alert_one_restart_and_one_recovery() {
    let (lab, hook) = (Lab::new(), Recorder::start());
    let options = format!(
        "--beat output:^polled --grace 2s --start-grace 30s --restart on-failure --alert webhook={}",
        hook.url("/")
    );
    let mut heeler = lab.start(&options, &["java", "-cp", &JAVA_CLASSES, "Poller"]);
    hook.wait_for_event("recovered");
    heeler.signal(rustix::process::Signal::TERM);
    heeler.wait();

    let alerts = hook.requests();
    assert_eq!(words(&alerts), ["stall", "recovered"]);
    assert_mentions(&alerts[0].json()["notes"], "Poller.main");
    assert_eq!([lab.events("restarting").len(), lab.events("recovered").len()], [1, 1]);
}

#[test]
fn a_hung_python_job_names_its_function() {
    let lab = Lab::new();
    // Under Yama, a process must agree to be read by one that is not its ancestor.
    let source = "import ctypes, time\n\
        ctypes.CDLL(None).prctl(0x59616d61, ctypes.c_long(-1))\n\
        def consume_batch():\n    print('ready')\n    time.sleep(300)\n\
        consume_batch()\n";
    std::fs::write(lab.path("consumer.py"), source).unwrap();
    let mut heeler = lab.start(WATCHED, &["python3", "consumer.py"]);
    assert_eq!(status(&mut heeler), 124);
    assert_mentions(&lab.event("stall")["summary"], "Python in consume_batch (consumer.py:5)");
}

#[test]
fn a_dump_that_hangs_does_not_hold_up_the_stop() {
    let lab = Lab::new();
    let tool = "mkdir bin; printf '#!/bin/sh\\necho $$ > spy; exec sleep 300' > bin/py-spy; chmod +x bin/*";
    assert!(lab.program(&["sh", "-c", tool]).status().unwrap().success());
    let path = format!("{}:{}", lab.path("bin").display(), std::env::var("PATH").unwrap());
    let job = ["--", "python3", "-c", "import time; print('ready'); time.sleep(300)"];
    let mut heeler = Process::spawn(lab.heeler(WATCHED).args(job).env("PATH", path));

    assert_eq!(status(&mut heeler), 124);
    assert_eq!(lab.event("stall")["cause"], "blocked");
    assert_mentions(heeler.stderr(), "py-spy: no answer");
    assert!(!exists(lab.pid("spy")));
}

#[test]
fn output_goes_into_alerts_only_when_asked_for() {
    for (option, expected) in [("", Value::Null), ("--alert-output", "hunter2".into())] {
        for (word, then) in [("stall", "sleep 300"), ("failed", "exit 1")] {
            let hook = Recorder::start();
            let options = format!("{WATCHED} --alert webhook={} {option}", hook.url("/"));
            Lab::new().shell(&options, &format!("echo hunter2; {then}")).wait();
            let alert = hook.wait_for_event(word);
            assert_eq!(alert["output"], expected);
            assert_eq!(alert.to_string().contains("hunter2"), !option.is_empty(), "{alert}");
        }
    }
}
