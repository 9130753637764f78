#![allow(unsafe_code)]

use std::os::unix::process::ExitStatusExt;
use std::thread::{self, sleep};

use heeler::EventKind::*;
use heeler::{Action, Builder, Config, Policy, Watchdog};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use testkit::child::{Process, in_child, role, this_test_as};
use testkit::{ms, wait_until};

use crate::hang_for_ever;

/// A watchdog for a process that is going to abort, and should leave no core file.
pub fn doomed(config: Config) -> Builder {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    Watchdog::builder().config(config)
}

pub fn killing_after(millis: u64) -> Config {
    Config::default()
        .workers(Policy::default().miss(ms(millis / 4)).stall(ms(millis / 2)).kill(ms(millis)))
}

#[track_caller]
pub fn assert_aborts(child: &mut Process) {
    assert_eq!(child.wait().signal(), Some(Signal::ABORT.as_raw()));
}

fn hang_in(dog: &Watchdog, group: &str, name: &str) -> ! {
    let _watch = dog.watch_builder(name).group(group).thread().unwrap();
    hang_for_ever()
}

#[test]
fn a_kill_reports_runs_its_actions_past_a_hung_one_and_aborts() {
    let mut child = in_child(|| {
        let actions = ["panics", "hangs", "speaks"].map(Action::custom);
        let policy = Policy::default().stall(ms(200)).kill(ms(300));
        let policy = actions.into_iter().fold(policy, |policy, action| policy.action(Kill, action));
        let dog = doomed(Config::default().workers(policy))
            .flush_timeout(ms(4000))
            .action("panics", |_| panic!("on purpose"))
            .action("hangs", |_| hang_for_ever())
            .action("speaks", |events| println!("last words of {}", events[0].watch()));
        hang_in(&dog.start().unwrap(), "workers", "worker_0");
    });
    assert_aborts(&mut child);
    let stderr = child.stderr();
    let report =
        &stderr[stderr.find("heeler: kill: \"worker_0\" has made no progress for ").unwrap()..];
    assert!(report.contains("(limit 300ms); aborting the process\n  blocked"), "{report}");
    assert!(report.contains("hang_for_ever") && child.stdout().contains("last words of worker_0"));
}

#[test]
fn a_slow_diagnosis_of_the_users_does_not_cost_a_kill_its_report() {
    let mut child = in_child(|| {
        let dog = doomed(killing_after(300)).start().unwrap();
        let never = || -> heeler::Diagnosis { hang_for_ever() };
        let watch = dog.watch_builder("job").group("workers");
        let _watch = watch.diagnose_with(testkit::PATIENCE, never).task().unwrap();
        hang_for_ever()
    });
    assert_aborts(&mut child);
    assert!(child.stderr().contains("heeler: kill: \"job\""), "{}", child.stderr());
}

#[test]
fn the_abort_lands_on_the_stuck_thread() {
    unsafe extern "C" {
        fn signal(number: i32, handler: extern "C" fn(i32)) -> usize;
        fn _exit(status: i32) -> !;
    }
    extern "C" fn exit_by_thread(_: i32) {
        let is_stuck = rustix::thread::name().is_ok_and(|name| name.as_c_str() == c"stuck");
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { _exit(if is_stuck { 42 } else { 1 }) }
    }
    let mut child = in_child(|| {
        // SAFETY: the handler only ends this process, in which nothing else handles the signal.
        unsafe { signal(Signal::ABORT.as_raw(), exit_by_thread) };
        let policy = Policy::default().action(Miss, Action::abort_after(testkit::PATIENCE));
        let dog = doomed(Config::default().workers(policy)).start().unwrap();
        let stuck = thread::Builder::new().name("stuck".into());
        let _ = stuck.spawn(move || hang_in(&dog, "workers", "worker_0")).unwrap().join();
    });
    assert_eq!(child.wait().code(), Some(42));
    assert!(child.stderr().contains("heeler: miss: \"worker_0\""));
}

#[test]
fn a_multikill_names_each_stuck_thread() {
    let mut child = in_child(|| {
        let policy =
            Policy::default().multikill(ms(300)).action(Multikill, Action::custom("count"));
        let dog = doomed(Config::default().workers(policy)).flush_timeout(ms(10_000));
        let dog = dog.action("count", |events| println!("{} stuck", events.len())).start().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| hang_in(&dog, "workers", "first"));
            scope.spawn(|| hang_in(&dog, "workers", "second"));
        });
    });
    assert_aborts(&mut child);
    assert!(child.stdout().contains("2 stuck"));
    for name in ["first", "second"] {
        assert!(child.stderr().contains(&format!("heeler: multikill: \"{name}\"")));
    }
}

#[cfg(feature = "config")]
#[test]
fn each_group_obeys_its_own_kill_limit_from_one_file() {
    if let Some(limits) = role() {
        let (main, workers) = limits.split_once(' ').unwrap();
        let text = format!(
            "watchdogs:\n  main_thread_watchdog: {{kill_timeout: {main}}}\n  \
             worker_watchdog: {{kill_timeout: {workers}}}"
        );
        let dog = doomed(text.parse().unwrap()).start().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| hang_in(&dog, "workers", "worker"));
            hang_in(&dog, "main_thread", "main");
        });
    }
    for (limits, victim) in [("10s 1s", "worker"), ("1s 10s", "main")] {
        let mut child = Process::spawn(&mut this_test_as(limits));
        assert_aborts(&mut child);
        let stderr = child.stderr();
        let kills: Vec<_> =
            stderr.lines().filter(|line| line.starts_with("heeler: kill")).collect();
        assert!(kills.len() == 1 && kills[0].contains(victim) && kills[0].contains("(limit 1s)"));
    }
}

#[test]
fn a_frozen_process_is_paused_and_not_killed_but_a_hang_across_the_pause_is_caught() {
    const LIMIT: u64 = 1000;
    if let Some(role) = role() {
        let policy = Policy::default().miss(ms(LIMIT)).stall(ms(LIMIT)).kill(ms(LIMIT));
        let dog = doomed(Config::default().workers(policy)).start().unwrap();
        let watch = dog.watch_builder("worker").group("workers").thread().unwrap();
        dog.flush(testkit::PATIENCE);
        println!("watching");
        loop {
            if role == "beating" {
                watch.beat();
            }
            sleep(ms(20));
            println!("pauses: {}.", dog.snapshot().scanner.pauses);
        }
    }
    let start = |role| Process::spawn(&mut this_test_as(role));
    let freeze = |children: &mut [Process]| {
        children.iter().for_each(|child| child.wait_for_text("watching"));
        children.iter_mut().for_each(|child| child.signal(Signal::STOP));
        sleep(ms(LIMIT + 200));
        children.iter_mut().for_each(|child| child.signal(Signal::CONT));
    };
    let mut healthy: Vec<_> = (0..20).map(|_| start("beating")).collect();
    for round in 1..=5 {
        freeze(&mut healthy);
        for child in &healthy {
            wait_until("the pause to be counted", || {
                let stdout = child.stdout();
                let last =
                    stdout.rsplit_once('.').and_then(|(text, _)| text.rsplit_once("pauses: "));
                last.is_some_and(|(_, count)| count.parse::<u32>().unwrap() >= round)
            });
        }
    }
    for child in &mut healthy {
        child.wait_for_text("heeler: paused: the whole process was frozen for");
        assert!(child.is_running() && !child.stderr().contains("\"worker\""));
    }
    drop(healthy);

    let mut hung = [start("hung")];
    freeze(&mut hung);
    assert_aborts(&mut hung[0]);
    assert!(hung[0].stderr().contains("heeler: kill: \"worker\""));
}
