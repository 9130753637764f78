//! Each way of being stuck is told from the others, and looking does no harm.

use std::process::Command;

use rustix::process::Signal;
use testkit::child::Process;

use crate::*;

#[test]
fn a_socket_read_names_the_peer_and_the_function() {
    let (_server, port) = silent_server();
    let job = start(&*C, &["socket", &port]);
    let expected = format!(
        "blocked reading from 127.0.0.1:{port} (recvfrom, fd 3), 0% CPU\n  in \"c\" (pid {})\n    0: ",
        job.id()
    );
    let report = report_with(&job, &[], &[&expected]);
    assert!(report.ends_with(": read_reply\n    2: main\n"), "{report}");

    let job = start(&*RUST, &["socket", &port]);
    let json = json_with(&job, &[&format!("blocked reading from 127.0.0.1:{port} ")]);
    assert_eq!(
        (&json["cause"], &json["stuck_thread"]["pid"]),
        (&"blocked".into(), &job.id().into())
    );
    let functions = functions(&json);
    assert!(functions.ends_with(&["stuck::read_reply", "stuck::main"]), "{json}");
    // The compiler merges this with the reads of other sockets.
    assert!(functions[1].contains("TcpStream"), "{json}");
}

#[test]
fn a_lock_wait_names_the_function() {
    let on_lock = "blocked waiting on a lock";
    report_with(&start(&*C, &["lock"]), &[], &[on_lock, "that it holds itself", ": take_ledger\n"]);
    report_with(&start(&*RUST, &["lock"]), &[], &[on_lock, ": stuck::take_ledger\n"]);
}

#[test]
fn a_spin_is_busy_and_has_a_stack_only_with_attach() {
    for program in [&*C, &*RUST] {
        let mut job = start(program, &["spin"]);
        report_with(&job, &[], &["busy running, ", "no stack: the thread is running; --attach"]);
        report_with(&job, &["--attach"], &["busy running, ", "spin_for_ever\n", "main\n"]);

        let status = std::fs::read_to_string(format!("/proc/{}/status", job.id())).unwrap();
        assert!(status.contains("State:\tR") && status.contains("TracerPid:\t0\n"), "{status}");
        assert!(job.is_running());
    }
}

#[test]
fn a_spin_that_loses_its_core_to_rivals_is_starved() {
    let core = rustix::thread::sched_getcpu().to_string();
    for program in [&*C, &*RUST] {
        let spin = |niceness| {
            start(
                "taskset",
                &["-c", &core, "nice", "-n", niceness, program.to_str().unwrap(), "spin"],
            )
        };
        let (victim, _rivals) = (spin("5"), [spin("0"), spin("0")]);
        report_with(&victim, &["--attach"], &["starved of CPU", "spin_for_ever"]);
    }
}

#[test]
fn a_stopped_process_has_a_stack_and_stays_stopped() {
    let mut job = start(&*C, &["spin"]);
    report_with(&job, &["--attach"], &["spin_for_ever"]);
    job.signal(Signal::STOP);
    report_with(&job, &["--attach"], &["stopped by a signal\n", "spin_for_ever"]);
    assert!(inspect(&job, &[]).starts_with("stopped by a signal\n"));
}

#[test]
fn timed_reads_and_polls_never_see_eintr() {
    let (_server, port) = silent_server();
    // Each of them exits at the first EINTR.
    let mut jobs = ["timed-read", "poll", "tight-poll"].map(|mode| start(&*C, &[mode, &port]));
    for job in &jobs[..2] {
        report_with(job, &[], &["blocked ", &port]);
        (0..10).for_each(|_| drop(inspect(job, &["--attach"])));
    }
    report_with(&jobs[2], &[], &["the thread is running"]);
    for job in &mut jobs {
        (0..20).for_each(|_| drop(inspect(job, &[])));
        assert!(job.is_running());
    }

    // A stop does interrupt the read, which shows that this test can fail.
    jobs[0].signal(Signal::STOP);
    report_with(&jobs[0], &[], &["stopped"]);
    jobs[0].signal(Signal::CONT);
    assert_eq!(jobs[0].wait().code(), Some(3));
}

#[test]
fn a_python_event_loop_names_its_peer_and_the_tool_for_its_frames() {
    let (_server, port) = silent_server();
    let script = format!(
        "import asyncio\nasync def fetch():\n  \
         reader, _ = await asyncio.open_connection('127.0.0.1', {port})\n  await reader.read(1)\n\
         asyncio.run(fetch())"
    );
    let job = start("/usr/bin/python3", &["-c", &script]);
    let summary = format!("blocked waiting for events on 127.0.0.1:{port} or ");
    report_with(&job, &[], &[&summary, &format!("py-spy dump --pid {}", job.id())]);
}

#[test]
fn among_a_jvms_idle_threads_the_one_on_a_socket_is_chosen() {
    let (_server, port) = silent_server();
    let job =
        Process::spawn(Command::new("java").arg(source("run/programs/Poller.java")).arg(&port));
    job.wait_for_text("polled");
    let first_lines = format!("0% CPU\n  in \"poller\" (pid {}, tid ", job.id());
    let report = report_with(&job, &[], &[&first_lines, &port, "Thread.print"]);
    assert!(report.starts_with(&format!("blocked reading from 127.0.0.1:{port} ")), "{report}");
}
