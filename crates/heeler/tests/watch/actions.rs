use std::fs;
use std::sync::{Arc, mpsc};
use std::thread;

use heeler::EventKind::*;
use heeler::{Action, Config, Event, Log, Policy, Watchdog};
use testkit::child::in_child;
use testkit::events::Collected;
use testkit::{ms, wait_for, wait_until};

use crate::{Heard, hang_for_ever};

#[test]
fn actions_run_in_order_with_the_graver_event_first() {
    let (ran, record) = Collected::<String>::with_callback();
    let record = Arc::new(record);
    let mut policy = Policy::default().miss(ms(50)).stall(ms(50));
    let mut builder = Watchdog::builder();
    for (event, name) in [(Miss, "c"), (Stall, "a"), (Miss, "d"), (Stall, "b")] {
        let record = record.clone();
        policy = policy.action(event, Action::custom(name));
        builder = builder.action(name, move |events| {
            record(&format!("{name} {} {}", events[0].kind(), events[0].watch()));
        });
    }
    let (dog, _heard) = Heard::start(builder.config(Config::default().group("io", policy)));
    let watch = dog.watch_builder("disk").group("io").thread().unwrap();
    ran.wait("the last action", |line| line.starts_with('d'));
    assert_eq!(
        ran.filter(|_| true),
        ["a stall disk", "b stall disk", "c miss disk", "d miss disk"]
    );

    let snapshot = dog.snapshot();
    let group = snapshot.groups.iter().find(|group| &*group.name == "io").unwrap();
    assert_eq!((group.watches, group.misses, group.stalls), (1, 1, 1));
    assert_eq!((snapshot.watches[0].misses, snapshot.watches[0].stalls), (1, 1));
    watch.finish();
}

#[test]
fn an_action_or_callback_that_panics_or_hangs_holds_up_no_other() {
    let (send, ran) = mpsc::channel();
    let actions = ["panics", "hangs", "works"].map(Action::custom);
    let policy = Policy::default().miss(ms(20)).stall(ms(60_000));
    let policy = actions.into_iter().fold(policy, |policy, action| policy.action(Miss, action));
    let builder = Watchdog::builder()
        .config(Config::default().workers(policy))
        .flush_timeout(ms(50))
        .on_event(|_| hang_for_ever())
        .on_event(|_| std::panic::resume_unwind(Box::new(())))
        .action("panics", |_| std::panic::resume_unwind(Box::new("on purpose")))
        .action("hangs", |_| hang_for_ever())
        .action("works", move |_| send.send(()).unwrap_or_default());
    let (dog, heard) = Heard::start(builder);
    let watch = dog.watch_builder("worker").group("workers").task().unwrap();
    for _ in 0..3 {
        ran.recv_timeout(testkit::PATIENCE).unwrap();
        watch.beat();
    }
    assert!(dog.snapshot().watches[0].misses >= 3);
    assert_eq!(
        heard.wait(Warning).detail(),
        Some("the action \"panics\" failed: it panicked: on purpose")
    );
    assert!(dog.snapshot().scanner.failed_actions >= 3);
    watch.finish();
}

#[test]
fn the_backtrace_action_writes_a_stack_once_in_its_cooldown() {
    let mut child = in_child(|| {
        let policy =
            Policy::default().miss(ms(200)).action(Miss, Action::backtrace_every(ms(600_000)));
        let policy = policy.action(Miss, Action::custom("tell"));
        let (send, missed) = mpsc::channel();
        let builder = Watchdog::builder().log(Log::Off).config(Config::default().workers(policy));
        let dog =
            builder.action("tell", move |_: &[Event]| send.send(()).unwrap()).start().unwrap();
        let watch = dog.watch_builder("worker").group("workers").thread().unwrap();
        for _ in 0..3 {
            missed.recv().unwrap();
            watch.beat();
        }
        watch.finish();
    });
    assert!(child.wait().success());
    assert_eq!(child.stderr().matches("heeler: backtrace of \"worker\": blocked").count(), 1);
    assert!(child.stderr().contains("the_backtrace_action_writes_a_stack"));
}

#[test]
fn the_profile_action_writes_folded_stacks_up_to_its_cap() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("profiles");
    let (send, ran) = mpsc::channel();
    let policy =
        Policy::default().miss(ms(100)).action(Miss, Action::profile_with(&path, ms(200), 2));
    let config = Config::default().workers(policy.action(Miss, Action::custom("tell")));
    let builder =
        Watchdog::builder().config(config).action("tell", move |_| send.send(()).unwrap());
    let (dog, _heard) = Heard::start(builder);
    for _ in 0..4 {
        let dog = dog.clone();
        thread::spawn(move || {
            let _watch = dog.watch_builder("stuck;worker").group("workers").thread().unwrap();
            hang_for_ever()
        });
        ran.recv_timeout(testkit::PATIENCE).unwrap();
    }
    let files = || fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path());
    wait_until("two profiles", || files().count() >= 2);
    assert_eq!(files().count(), 2);
    for file in files() {
        let text =
            wait_for("its text", || fs::read_to_string(&file).ok().filter(|text| !text.is_empty()));
        let (stack, count) = text.lines().next().unwrap().rsplit_once(' ').unwrap();
        assert!(stack.starts_with("stuck,worker;") && stack.contains("hang_for_ever;"), "{stack}");
        assert!(count.parse::<u32>().unwrap() >= 1);
    }
}

#[test]
fn a_policy_that_cannot_work_is_refused_at_start() {
    let policy = Policy::default;
    for (policy, fault) in [
        (policy().miss(ms(0)), "group workers: miss_timeout is 0s"),
        (policy().kill(std::time::Duration::from_micros(500)), "kill_timeout is 500µs"),
        (policy().multikill_threshold(f64::NAN), "must be from 0 to 100"),
        (policy().action(Died, Action::abort()), "not on died"),
        (policy().action(Miss, Action::profile("")), "profile_path is empty"),
        (policy().action(Miss, Action::custom("page")), "no action is called \"page\""),
    ] {
        let error =
            Watchdog::builder().config(Config::default().workers(policy)).start().unwrap_err();
        assert!(error.to_string().contains(fault), "{error}");
    }
}
