use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use heeler::stats::LoopMeasure::{LoopDuration, PollDelay};
use heeler::{Config, EventKind};
use testkit::child::in_child;
use testkit::ms;

use crate::support::*;

#[inline(never)]
fn run_callback(length: Duration) {
    thread::sleep(length);
}

/// Runs one turn of a loop, with a callback of each length.
fn run_turn(kennel: &Kennel, callbacks: &[Duration]) -> heeler::stats::Histogram {
    let mut watch = kennel.dog.watch_loop("loop", "workers").unwrap();
    watch.poll(None, drop);
    for &length in callbacks {
        run_callback(length);
        watch.beat();
    }
    watch.poll(None, drop);
    let turns = kennel.histogram("loop", LoopDuration);
    watch.finish();
    turns
}

#[test]
fn a_long_turn_of_short_callbacks_is_one_sample_and_no_kill() {
    assert_survives(in_child(|| {
        let kennel = Kennel::deadly();
        let turns = run_turn(&kennel, &[ms(100); 30]);
        assert_eq!(turns.count(), 1);
        assert!(turns.max() >= ms(3000), "{turns:?}");
        kennel.assert_quiet();
    }));
}

#[test]
fn one_long_callback_kills() {
    let child = in_child(|| drop(run_turn(&Kennel::deadly(), &[ms(20_000)])));
    let report = last_words(child, EventKind::Kill);
    assert!(report.contains("\"loop\"") && report.contains("run_callback"), "{report}");
}

#[test]
fn waiting_in_the_poll_is_idle_and_is_not_work() {
    let kennel = Kennel::new();
    let mut watch = kennel.dog.watch_loop("loop", "main_thread").unwrap();
    let (send, receive) = mpsc::channel();
    let mut poll = |timeout| watch.poll(Some(timeout), |_| receive.recv_timeout(timeout));
    poll(MISS * 3).unwrap_err();
    send.send(()).unwrap();
    poll(ms(60_000)).unwrap();

    let (work, delay) =
        (kennel.histogram("loop", LoopDuration), kennel.histogram("loop", PollDelay));
    assert!(work.count() == 1 && work.max() < MISS, "{work:?}");
    assert!(delay.count() == 1 && delay.max() < MISS * 3, "the early wake counted: {delay:?}");
    watch.finish();
    kennel.assert_quiet();
    assert!(kennel.dog.snapshot().loops.is_empty());
}

#[test]
fn a_loop_that_returns_early_has_died() {
    let kennel = Kennel::new();
    let mut watch = kennel.dog.watch_loop("loop", "workers").unwrap();
    watch.before_poll(None);
    drop(watch);
    kennel.wait_for(EventKind::Died, "loop");
}

#[test]
fn histograms_are_off_by_default() {
    let kennel = Kennel::with(Config::default());
    let watch = kennel.dog.watch_loop("loop", "workers").unwrap();
    let _runtime = kennel.runtime(Form::Built, multi_thread(1));
    assert!(kennel.dog.snapshot().loops.is_empty());
    watch.finish();
}

#[test]
fn an_unknown_group_is_refused() {
    let error = Kennel::new().dog.watch_loop("loop", "wokrers").unwrap_err().to_string();
    assert!(error.contains("no group \"wokrers\""), "{error}");
}
