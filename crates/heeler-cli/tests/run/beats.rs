//! Files, sd_notify and probes.

use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::SeqCst;

use testkit::child::Process;
use testkit::http::{Recorder, Reply};

use crate::lab::*;

const GRACE: &str = "--grace 2s --start-grace 30s";

/// A script that beats for longer than the grace period, and then hangs.
fn beat_then_hang(beat: &str) -> String {
    format!("set -e; for n in $(seq 25); do {beat}; sleep 0.1; done; touch survived; sleep 300")
}

#[test]
fn each_way_of_beating_keeps_a_job_alive_until_it_stops() {
    let ways = [
        ("file", "touch $HEELER_BEAT_FILE"),
        ("file", "echo $n > $HEELER_BEAT_FILE"),
        ("file", "touch new; mv new $HEELER_BEAT_FILE"),
        ("file", "$HEELER beat"),
        ("notify", "$HEELER beat"),
        ("notify", "systemd-notify --ready --status=polling WATCHDOG=1"),
    ];
    let runs = ways.map(|(kind, beat)| {
        let lab = Lab::new();
        (lab.shell(&format!("--beat {kind} {GRACE}"), &beat_then_hang(beat)), lab, beat)
    });
    for (mut heeler, lab, beat) in runs {
        assert_eq!(status(&mut heeler), 124, "{beat}");
        assert!(lab.has("survived"), "{beat}");
        let mut left =
            std::fs::read_dir(lab.path("")).unwrap().map(|entry| entry.unwrap().file_name());
        assert!(!left.any(|name| name.to_string_lossy().starts_with("heeler-")));
    }
}

#[test]
fn output_is_no_beat_for_a_job_that_beats_otherwise() {
    let script =
        "while :; do echo busy; systemd-notify --status=busy XWATCHDOG=1; sleep 0.05; done";
    let lab = Lab::new();
    assert_eq!(status(&mut lab.shell("--beat notify --grace 500ms", script)), 124);
    assert_eq!(lab.event("stall")["never_started"], true);
}

#[test]
fn a_beat_with_no_one_to_hear_it_is_an_error() {
    let mut beat = Process::spawn(&mut Lab::new().program(&[HEELER, "beat"]));
    assert_eq!(status(&mut beat), 1);
    assert_mentions(beat.stderr(), "heeler run --beat file");
}

#[test]
fn a_notifying_job_learns_its_limit_and_can_change_it() {
    let lab = Lab::new();
    let script = "echo $WATCHDOG_USEC ${WATCHDOG_PID-none}
        systemd-notify --ready WATCHDOG_USEC=3000000; sleep 1.5; systemd-notify WATCHDOG=1; sleep 300";
    let mut heeler = lab.shell("--beat notify --grace 1s --start-grace 30s", script);
    assert_eq!(status(&mut heeler), 124);
    assert_eq!(heeler.stdout(), "1000000 none\n");
    assert_eq!(lab.event("stall")["limit_ms"], 3000);
}

#[test]
fn a_job_that_switches_its_limit_off_does_not_do_so_silently() {
    let script = "systemd-notify --ready WATCHDOG_USEC=0; sleep 1";
    let lab = Lab::new();
    let mut heeler = lab.shell("--beat notify --grace 500ms --start-grace 30s", script);
    assert_eq!(status(&mut heeler), 0);
    assert_mentions(heeler.stderr(), "has switched off its limit");
}

#[test]
fn a_notifying_job_can_ask_for_more_time_once() {
    let lab = Lab::new();
    let script = "systemd-notify --ready EXTEND_TIMEOUT_USEC=60000000
        sleep 1.5; touch survived; systemd-notify WATCHDOG=1; sleep 300";
    assert_eq!(status(&mut lab.shell("--beat notify --grace 1s --start-grace 30s", script)), 124);
    assert!(lab.has("survived"));
    assert_eq!(lab.event("stall")["limit_ms"], 1000);
}

#[test]
fn a_trigger_is_a_stall_whatever_follows_it() {
    let lab = Lab::new();
    let script =
        "systemd-notify --ready WATCHDOG=trigger; while :; do $HEELER beat; sleep 0.05; done";
    assert_eq!(status(&mut lab.shell("--beat notify --grace 10s", script)), 124);
    assert_mentions(&lab.event("stall")["summary"], "WATCHDOG=trigger");
}

#[test]
fn the_first_of_several_grace_periods_is_only_a_miss() {
    let lab = Lab::new();
    let options = "--beat file --grace 200ms --grace-periods 100 --start-grace 30s";
    let script = "$HEELER beat; until grep -q miss events; do sleep 0.02; done; $HEELER beat";
    assert_eq!(status(&mut lab.shell(options, script)), 0);
    assert_eq!([lab.events("miss").len(), lab.events("stall").len()], [1, 0]);
}

#[test]
fn a_reported_stall_can_recover() {
    let lab = Lab::new();
    let script = "echo; until grep -q stall events; do sleep 0.02; done
        until grep -q recovered events; do echo; sleep 0.02; done; exit 7";
    let mut heeler = lab.shell("--beat output --grace 300ms --on-stall report", script);
    assert_eq!(status(&mut heeler), 7);
}

#[test]
fn an_http_probe_beats_until_it_fails_and_survives_one_lost_request() {
    let code = Arc::new(AtomicU16::new(200));
    let (answer, mut asked) = (Arc::clone(&code), 0);
    let service = Recorder::answering(move |_| {
        asked += 1;
        if asked == 2 { Reply::Hang } else { Reply::new(answer.load(SeqCst), "") }
    });
    let lab = Lab::new();
    let mut command = lab.heeler("--beat http:env:PROBE --grace 3s --start-grace 30s");
    command.args(["sh", "-c", "echo ${PROBE-hidden}; sleep 300"]);
    let mut heeler = Process::spawn(command.env("PROBE", service.url("/health?key=hunter2")));

    assert_eq!(service.wait_for_requests(5)[0].target, "/health?key=hunter2");
    assert_eq!(lab.events("stall").len(), 0);
    code.store(503, SeqCst);
    assert_eq!(status(&mut heeler), 124);
    assert_mentions(heeler.stderr(), "last probe: http status: 503");
    assert_eq!(heeler.stdout(), "hidden\n");
}

#[test]
fn a_command_probe_beats_until_it_fails() {
    let lab = Lab::new();
    let mut command = lab.heeler(GRACE);
    command.args(["--beat", "exec:echo >> probes; echo noise; test ! -e sick", "sleep", "300"]);
    let mut heeler = Process::spawn(&mut command);
    lab.wait_for_lines("probes", 6);
    assert_eq!(lab.events("stall").len(), 0);
    lab.touch("sick");
    assert_eq!(status(&mut heeler), 124);
    assert_mentions(heeler.stderr(), "last probe: exit status: 1");
    assert_eq!(heeler.stdout(), "");
}

/// The probe forks out of its session and hangs. The job ends well once five such have come and
/// only the last few are left, and when there is no zombie among the supervisor's children.
const HUNG_PROBES: [&str; 9] = [
    "--on-stall=report",
    "--grace=200ms",
    "--beat",
    "exec:setsid sh -c 'echo $$ >> forks; exec sleep 300' & sleep 300",
    "--",
    "sh",
    "-c",
    r#"until [ "$(cat forks 2> /dev/null | wc -l)" -ge 5 ]; do sleep 0.05; done
    for pid in $(head -n 5 forks); do while [ -e /proc/$pid ]; do sleep 0.05; done; done
    supervisor=$(cut -d ' ' -f 4 /proc/$PPID/stat); echo $supervisor
    while grep -qs ") Z $supervisor " /proc/[0-9]*/stat; do sleep 0.01; done"#,
    "job",
];

#[test]
fn probes_that_fork_and_hang_leave_nothing_behind() {
    let lab = Lab::new();
    assert_eq!(status(&mut Process::spawn(lab.heeler("").args(HUNG_PROBES))), 0);
    lab.lines("forks").iter().for_each(|pid| wait_until_dead(pid.parse().unwrap()));
}

#[test]
fn as_pid_1_too_probes_leave_nothing_behind() {
    let lab = Lab::new();
    let mut heeler = Process::spawn(lab.as_pid_1(&[HEELER, "run"]).args(HUNG_PROBES));
    assert_eq!((status(&mut heeler), heeler.stdout()), (0, "1\n".to_owned()));
}
