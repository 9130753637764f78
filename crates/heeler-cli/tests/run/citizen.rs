//! Living with shells, terminals, systemd and Kubernetes.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Stdio};

use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, tcgetattr};
use testkit::child::Process;
use testkit::http::Recorder;
use testkit::redis::Server;
use testkit::{PATIENCE, free_port, wait_until};

use crate::lab::*;

const IDLE: &str = "while :; do sleep 0.02; done";

#[test]
fn the_exit_status_is_the_jobs_own() {
    let lab = Lab::new();
    lab.touch("plain-file");
    let cases: [(&[&str], i32); 5] = [
        (&["true"], 0),
        (&["sh", "-c", "exit 42"], 42),
        (&["sh", "-c", "kill -USR1 $$"], 138),
        (&["./plain-file"], 126),
        (&["no-such-program"], 127),
    ];
    for (job, code) in cases {
        let mut heeler = lab.start(if code / 2 == 63 { "--restart always" } else { "" }, job);
        assert_eq!((status(&mut heeler), heeler.stdout()), (code, String::new()));
        assert_eq!(heeler.stderr().is_empty(), code == 0);
    }
    assert_mentions(&lab.events("failed")[3]["detail"], "no-such-program");
}

#[test]
fn a_script_whose_interpreter_is_missing_is_not_called_missing_itself() {
    let lab = Lab::new();
    let write = "printf '#!/bin/sh\\r\\n' > script; chmod +x script";
    assert_eq!(status(&mut lab.shell("", write)), 0);
    let mut heeler = lab.start("", &["./script"]);
    assert_eq!(status(&mut heeler), 127);
    assert_mentions(heeler.stderr(), "its interpreter was not found");
}

#[test]
fn the_job_gets_our_stdin_and_no_other_file_or_signal_state_of_ours() {
    let lab = Lab::new();
    fs::write(lab.path("input"), "question\n").unwrap();
    let job = ["sh", "-c", "cat; ls /proc/self/fd; exec grep -E 'Sig(Blk|Ign)' /proc/self/status"];
    let output = |words: &[&str]| {
        let mut command = lab.program(words);
        let output = command.args(job).stdin(File::open(lab.path("input")).unwrap()).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let supervised = output(&["nohup", HEELER, "run", "--beat", "notify", "--grace", "1m"]);
    assert_mentions(&supervised, "question");
    assert_eq!(supervised, output(&["nohup"]));
}

#[test]
fn signals_are_passed_on_and_sigterm_ends_the_restarts() {
    let lab = Lab::new();
    let script = format!(
        "for name in HUP USR1 QUIT; do trap \"echo $name\" $name; done; trap 'exit 5' TERM; echo ready; {IDLE}"
    );
    let mut heeler = lab.shell("--restart always", &script);
    heeler.wait_for_text("ready");
    for (signal, name) in [(Signal::HUP, "HUP"), (Signal::USR1, "USR1"), (Signal::QUIT, "QUIT")] {
        heeler.signal(signal);
        heeler.wait_for_text(name);
    }
    heeler.signal(Signal::TERM);
    assert_eq!(status(&mut heeler), 5);
    assert_eq!(lab.events("failed").len(), 0);
}

#[test]
fn dying_of_a_hangup_is_an_end_and_dying_of_another_signal_is_a_failure() {
    for (signal, code, failures) in [(Signal::HUP, 129, 0), (Signal::USR1, 0, 1)] {
        let lab = Lab::new();
        let script = "[ -e ran ] || { touch ran; echo ready; exec sleep 300; }";
        let mut heeler = lab.shell("--restart on-failure", script);
        heeler.wait_for_text("ready");
        heeler.signal(signal);
        assert_eq!((status(&mut heeler), lab.events("failed").len()), (code, failures));
    }
}

#[test]
fn a_job_that_is_winding_down_owes_no_beats_but_may_send_them() {
    let script = "trap 'sleep 3; systemd-notify STOPPING=1; exit $?' TERM
        while :; do systemd-notify WATCHDOG=1; echo ready; sleep 0.02; done";
    let lab = Lab::new();
    let mut heeler = lab.shell("--beat notify --grace 2s --start-grace 30s", script);
    heeler.wait_for_text("ready");
    heeler.signal(Signal::TERM);
    assert_eq!(status(&mut heeler), 0);
}

#[test]
fn a_job_that_ignores_our_sigterm_is_killed() {
    let lab = Lab::new();
    let mut heeler = lab.shell("--kill-after 200ms", "trap '' TERM; echo ready; sleep 300");
    heeler.wait_for_text("ready");
    heeler.signal(Signal::TERM);
    assert_eq!(status(&mut heeler), 137);
}

#[test]
fn as_pid_1_it_reaps_strangers_and_obeys_sigterm() {
    // The stranger is orphaned once heeler has taken the shell's place.
    let entry = r#"(until [ -e started ]; do sleep 0.02; done; sh -c 'echo $$ > stranger' &) &
        exec $HEELER run -- sh -c "$0""#;
    let job = "touch started; until [ -s stranger ]; do sleep 0.02; done
        while [ -e /proc/$(cat stranger) ]; do sleep 0.02; done
        [ $(cut -d ' ' -f 4 /proc/$PPID/stat) = 1 ] && kill -TERM 1 && sleep 300";
    let lab = Lab::new();
    assert_eq!(status(&mut Process::spawn(&mut lab.as_pid_1(&["sh", "-c", entry, job]))), 143);
}

/// An interactive shell on a terminal of its own.
struct Session {
    shell: Child,
    terminal: File,
    screen: String,
}

impl Session {
    fn open(lab: &Lab) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = openpt(flags).unwrap();
        unlockpt(&terminal).unwrap();
        let side = || Stdio::from(ioctl_tiocgptpeer(&terminal, flags).unwrap());
        // A session leader takes the first terminal that it opens.
        let script = "exec sh -i <> $(tty)";
        let mut command = lab.program(&["sh", "-c", script]);
        let shell = command.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        rustix::io::ioctl_fionbio(&terminal, true).unwrap();
        Self { shell, terminal: terminal.into(), screen: String::new() }
    }

    #[track_caller]
    fn answer(&mut self, keys: &str, expected: &str) {
        self.terminal.write_all(keys.as_bytes()).unwrap();
        wait_until(&format!("{expected:?} on the screen"), || {
            let _ = self.terminal.read_to_string(&mut self.screen);
            self.screen.contains(expected)
        });
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.shell.kill();
        let _ = self.shell.wait();
        println!("{}", self.screen);
    }
}

#[test]
fn on_a_terminal_a_skipped_run_says_so() {
    let (lab, store) = (Lab::new(), Server::start());
    let run = format!("$HEELER run --lock a --store {} --once-per 1h true", store.url());
    Session::open(&lab).answer(&format!("{run}; {run}\n"), "has already succeeded");
}

#[test]
fn on_a_terminal_the_job_reads_its_answer_and_gets_each_key_once() {
    let job = "import signal, time
count = []
signal.signal(signal.SIGINT, lambda *_: count.append(1))
print('name?'); print('hello', input())
print('hello', input())
while not count: time.sleep(0.01)
time.sleep(0.5); print(len(count), 'interrupt'); exit(9)";
    for options in ["--restart always", "--beat output --grace 1m"] {
        let lab = Lab::new();
        fs::write(lab.path("ask.py"), job).unwrap();
        let mut session = Session::open(&lab);
        session.answer(&format!("$HEELER run {options} python3 ask.py\n"), "name?");
        session.answer("Ada\n", "hello Ada");
        session.answer("\x1a", "Stopped");
        session.answer("fg; echo status $?\nBo\n", "hello Bo");
        session.answer("\x03", "1 interrupt");
        session.answer("", "status 9");
        session.answer("echo $((6 * 7))\n", "42");
    }
}

#[test]
fn a_job_that_is_killed_leaves_the_terminal_as_it_was() {
    let lab = Lab::new();
    let mut session = Session::open(&lab);
    let job = "stty -echo; $HEELER beat; sleep 300";
    let run = format!("$HEELER run --beat file --grace 300ms --start-grace 30s sh -c '{job}'");
    session.answer(&format!("{run}; echo status $?\n"), "status 124");
    assert!(tcgetattr(&session.terminal).unwrap().local_modes.contains(LocalModes::ECHO));
}

#[test]
fn under_systemd_a_standby_is_ready_and_feeds_the_watchdog() {
    let (lab, store) = (Lab::new(), Server::start());
    let lock = format!("--lock a --store {}", store.url());
    let mut holder = lab.start(&lock, &["sleep", "300"]);
    lab.event("started");

    let manager = UnixDatagram::bind(lab.path("manager")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let wait_for_message = |start: &str| {
        wait_until(start, || {
            let mut message = [0; 4096];
            manager.recv(&mut message).is_ok() && message.starts_with(start.as_bytes())
        });
    };
    let mut command = lab.heeler(&lock);
    command.args(["sh", "-c", "echo ${NOTIFY_SOCKET-no} ${WATCHDOG_USEC-no}; sleep 300"]);
    command.env("NOTIFY_SOCKET", lab.path("manager")).env("WATCHDOG_USEC", "300000");
    let mut standby = Process::spawn(&mut command);
    ["STATUS=standby", "READY=1", "WATCHDOG=1", "WATCHDOG=1"]
        .into_iter()
        .for_each(wait_for_message);

    holder.signal(Signal::TERM);
    ["STATUS=started", "WATCHDOG=1"].into_iter().for_each(wait_for_message);
    standby.wait_for_text("no no");
    standby.signal(Signal::TERM);
    standby.wait();
}

#[test]
fn the_verdict_goes_to_the_termination_log() {
    let lab = Lab::new();
    let options = "--beat output --grace 200ms --start-grace 30s --termination-log verdict";
    let hook = Recorder::start();
    for sharing in [String::new(), format!("--alert-output --alert webhook={}", hook.url("/"))] {
        lab.shell(&format!("{options} {sharing}"), "printf '%3000s\\n' 完; sleep 300").wait();
        let verdict = fs::read_to_string(lab.path("verdict")).unwrap();
        assert!(verdict.starts_with("heeler: stall:") && verdict.len() <= 4096, "{verdict}");
        assert_eq!(verdict.ends_with("完\n"), !sharing.is_empty(), "{verdict}");
    }

    lab.shell("--termination-log verdict", "echo its own words > verdict; exit 1").wait();
    assert_eq!(lab.lines("verdict"), ["its own words"]);
}

#[test]
fn the_event_log_can_be_rotated() {
    let lab = Lab::new();
    let script = "until grep -q started events; do sleep 0.02; done; mv events old";
    assert_eq!(status(&mut lab.shell("", script)), 0);
    assert_eq!([lab.lines("old").len(), lab.events("exited").len()], [1, 1]);
}

fn request(port: u16, path: &str) -> ureq::RequestBuilder<ureq::typestate::WithoutBody> {
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    agent.get(format!("http://127.0.0.1:{port}{path}"))
}

#[test]
fn a_token_guards_the_stacks_and_not_the_probes() {
    let (lab, port) = (Lab::new(), free_port());
    let token = "a-token-that-is-long-enough";
    fs::write(lab.path("token"), format!("{token}\n")).unwrap();
    let options =
        format!("--beat file --grace 50ms --on-stall report --listen {port} --token-file token");
    let _heeler = lab.start(&options, &["sleep", "300"]);
    lab.event("stall");
    assert!(request(port, "/metrics").call().is_ok());
    assert!(matches!(request(port, "/status").call(), Err(ureq::Error::StatusCode(401))));
    wait_until("the stack on the page", || {
        let answer =
            request(port, "/status").header("Authorization", format!("Bearer {token}")).call();
        answer.unwrap().body_mut().read_to_string().unwrap().contains("nanosleep")
    });
}

#[test]
fn a_user_who_is_not_root_gets_the_stack_and_the_stop() {
    let lab = Lab::new();
    lab.open_to_all();
    // Open files lead to the programs, whose directories the user may not be able to enter.
    let script = format!(
        r#"exec {} /dev/fd/3 run --events events --beat file --grace 300ms --start-grace 30s \
            --kill-after 100ms -- sh -c "$0" 3< $HEELER 4< {}"#,
        *WITHOUT_ROOT, *C_JOB
    );
    let job = format!("{LITTER} id -u > user; /dev/fd/3 beat; /dev/fd/4 lock");
    assert_eq!(status(&mut Process::spawn(&mut lab.program(&["sh", "-c", &script, &job]))), 124);
    assert_ne!(lab.lines("user"), ["0"]);
    assert_mentions(&lab.event("stall")["summary"], "waiting on a lock");
    assert!(!exists(lab.pid("deaf")) && !exists(lab.pid("far")));
}

#[test]
fn a_job_that_gives_up_root_can_still_beat() {
    for (kind, beat) in
        [("file", "touch $HEELER_BEAT_FILE"), ("notify", "systemd-notify WATCHDOG=1")]
    {
        let lab = Lab::new();
        lab.open_to_all();
        let script = format!("exec {} sh -c '{beat}; sleep 300'", *WITHOUT_ROOT);
        let mut heeler =
            lab.shell(&format!("--beat {kind} --grace 200ms --start-grace 1m"), &script);
        assert_eq!(status(&mut heeler), 124, "{kind}");
    }
}

#[test]
fn the_listener_follows_the_job() {
    let (lab, port) = (Lab::new(), free_port());
    let options = format!(
        "--name orders --beat file --grace 2s --start-grace 1m --on-stall report --listen {port}"
    );
    let _heeler =
        lab.shell(&options, "until [ -e go ]; do sleep 0.02; done; $HEELER beat; sleep 300");
    let get = |path| request(port, path).call();
    lab.event("started");
    assert!(get("/healthz").is_ok() && get("/readyz").is_err());

    lab.touch("go");
    wait_until("readiness", || get("/readyz").is_ok());
    lab.event("stall");
    assert!(matches!(get("/healthz"), Err(ureq::Error::StatusCode(503))));
    assert_mentions(get("/metrics").unwrap().body_mut().read_to_string().unwrap(), "orders");

    let mut second = lab.start(&format!("--listen {port}"), &["touch", "ran"]);
    assert_eq!(status(&mut second), 125);
    assert!(!lab.has("ran"));
}
