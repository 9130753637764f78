//! Stopping a tree, and starting it again.

use rustix::process::Signal;
use testkit::child::Process;
use testkit::http::Recorder;

use crate::lab::*;

const WATCHED: &str = "--beat output --grace 200ms --start-grace 30s --kill-after 200ms";

fn assert_litter_is_gone(lab: &Lab) {
    assert!(!exists(lab.pid("deaf")) && !exists(lab.pid("far")));
}

#[test]
fn a_stall_stops_the_whole_tree_and_no_other_process() {
    let lab = Lab::new();
    // The bystanders share heeler's group and session, one is its child, and one is an orphan.
    let wrapper = format!(
        r#"linger() {{ exec > /dev/null 2>&1; until [ -e finish ] || [ ! -d "$PWD" ]; do sleep 0.02; done; echo >> lived; }}
        linger &
        (sleep 0.1; linger &) &
        exec $HEELER run {WATCHED} -- sh -c "$0""#
    );
    let job = format!("{LITTER} trap 'touch had-term; exit' TERM; echo; sleep 300 & wait");
    let mut heeler = Process::spawn(&mut lab.program(&["sh", "-c", &wrapper, &job]));

    assert_eq!(status(&mut heeler), 124);
    assert_litter_is_gone(&lab);
    assert!(lab.has("had-term"));
    lab.touch("finish");
    lab.wait_for_lines("lived", 2);
}

#[test]
fn a_stopped_job_still_gets_to_handle_sigterm() {
    let lab = Lab::new();
    let options = "--beat output --grace 200ms --start-grace 30s --kill-after 1m";
    let mut heeler = lab.shell(options, "trap 'touch had-term; exit' TERM; echo; kill -STOP $$");
    assert_eq!(status(&mut heeler), 124);
    assert_eq!(lab.event("stall")["cause"], "stopped");
    assert!(lab.has("had-term"));
}

#[test]
fn a_job_that_keeps_forking_cannot_outrun_the_kill() {
    let lab = Lab::new();
    let script = format!(
        "{ALONE} trap '' TERM; echo; for n in $(seq 999); do setsid sleep 300 & sleep 0.005; done"
    );
    assert_eq!(status(&mut lab.shell(WATCHED, &script)), 124);
    assert_eq!(status(&mut lab.shell("", ALONE)), 0);
    assert!(!lab.has("overlap"));
}

#[test]
fn a_job_that_ends_leaves_nothing_behind() {
    let lab = Lab::new();
    assert_eq!(status(&mut lab.shell("--kill-after 100ms", &format!("{LITTER} exit 3"))), 3);
    assert_litter_is_gone(&lab);
}

#[test]
fn a_job_that_beats_is_still_stopped_at_its_time_limit() {
    let lab = Lab::new();
    let options = "--beat output --grace 1m --max-runtime 500ms";
    let mut heeler = lab.shell(options, "trap 'exit 0' TERM; while :; do echo; sleep 0.02; done");
    assert_eq!(status(&mut heeler), 124);
    assert_mentions(heeler.stderr(), "is over its time (limit 500ms)");
    assert!(lab.event("failed")["cause"].is_string());
}

#[test]
fn the_tree_goes_when_the_supervisor_is_killed() {
    let lab = Lab::new();
    let mut heeler = lab.shell("--kill-after 100ms", &format!("{LITTER} echo ready; sleep 300"));
    heeler.wait_for_text("ready");
    heeler.signal(Signal::KILL);
    [lab.pid("deaf"), lab.pid("far")].into_iter().for_each(wait_until_dead);
}

#[test]
fn the_tree_goes_when_the_guard_is_killed() {
    let lab = Lab::new();
    let mut heeler =
        lab.shell("--restart always", &format!("{LITTER} echo $PPID > guard; sleep 300"));
    signal_guard(&heeler, lab.pid("guard"), Signal::KILL);
    assert_eq!(status(&mut heeler), 125);
    assert_mentions(heeler.stderr(), "guard process died");
    assert_litter_is_gone(&lab);
}

#[test]
fn the_jobs_group_goes_even_when_supervisor_and_guard_are_both_killed() {
    let lab = Lab::new();
    let script = "trap '' TERM; sleep 300 & echo $! > child; echo $PPID > guard; wait";
    let mut heeler = lab.shell("", script);
    let guard = lab.pid("guard");
    lab.event("started");
    heeler.signal(Signal::STOP);
    signal_guard(&heeler, guard, Signal::KILL);
    heeler.signal(Signal::KILL);
    wait_until_dead(lab.pid("child"));
}

#[test]
fn a_restart_never_runs_beside_a_remnant_and_keeps_to_its_budget() {
    let (lab, hook) = (Lab::new(), Recorder::start());
    let options = format!(
        "{WATCHED} --restart on-failure --max-restarts 2/1h --alert webhook={}",
        hook.url("/")
    );
    let mut heeler = lab.shell(&options, &format!("{ALONE} {LITTER} echo run; sleep 300"));
    assert_eq!(status(&mut heeler), 124);
    assert_eq!(heeler.stdout(), "run\n".repeat(3));
    assert!(!lab.has("overlap"));
    assert_mentions(hook.wait_for_event("gave_up"), "2 restarts in 1h");
}

#[test]
fn each_restart_policy_does_what_it_says() {
    let fails_once = "echo run; [ -e ran ] || { touch ran; exit 3; }";
    let cases = [("no", 3, 1), ("on-failure", 0, 2), ("always --max-restarts 2/1h", 0, 3)];
    let runs = cases.map(|(policy, code, count)| {
        let lab = Lab::new();
        (lab.shell(&format!("--restart {policy}"), fails_once), lab, code, count)
    });
    for (mut heeler, _lab, code, count) in runs {
        assert_eq!((status(&mut heeler), heeler.stdout().lines().count()), (code, count));
    }
}

#[test]
fn a_job_without_beats_recovers_by_staying_up() {
    let (lab, hook) = (Lab::new(), Recorder::start());
    let options = format!("--restart always --alert webhook={}", hook.url("/"));
    let _heeler = lab.shell(&options, "[ -e ran ] || { touch ran; exit 3; }; sleep 300");
    assert_mentions(hook.wait_for_event("failed"), "exited with status 3");
    hook.wait_for_event("recovered");
}

#[test]
fn a_tree_that_cannot_be_killed_raises_an_alert_and_blocks_the_restart() {
    let (lab, hook) = (Lab::new(), Recorder::start());
    let options = format!("{WATCHED} --restart always --alert webhook={}", hook.url("/"));
    let job = "import ctypes, os, time
ctypes.CDLL(None).prctl(0x59616d61, ctypes.c_long(-1))  # Lets any process trace it, under Yama.
print(os.getpid(), file=open('job', 'a'), flush=True)
while not os.path.exists('held'): time.sleep(0.02)
print(); time.sleep(300)";
    let _heeler = lab.start(&options, &["python3", "-c", job]);
    // A tracer that asks to see the job's exit, and never lets it go on, keeps it from dying.
    let tracer = format!(
        "import ctypes, time
assert ctypes.CDLL(None).ptrace(0x4206, {}, None, ctypes.c_long(0x40)) == 0
open('held', 'w'); time.sleep(300)",
        lab.pid("job")
    );
    let tracer = Process::spawn(&mut lab.program(&["python3", "-c", &tracer]));

    assert_mentions(hook.wait_for_event("gave_up"), "cannot be killed");
    assert_eq!(lab.events("restarting").len(), 0);
    drop(tracer);
    lab.wait_for_lines("job", 2);
}
