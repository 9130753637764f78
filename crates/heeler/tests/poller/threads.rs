use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread::sleep;

use heeler::EventKind::*;
use heeler::poller::{OnStall, Poller, Round};
use heeler::restart::Budget;
use heeler::stats::Breaker;
use heeler::{Cause, Watchdog};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use testkit::child::in_child;
use testkit::{PATIENCE, ms, wait_until};

use crate::{Instance, Outcome, hang_for_ever};

fn poller() -> Poller {
    Poller::new("orders", ms(20)).grace(ms(400))
}

#[test]
fn errors_and_panics_are_retried_and_a_whole_grace_of_them_is_a_failing_stall() {
    let instance = Instance::start();
    let mended = Arc::new(AtomicBool::new(false));
    let (is_mended, mut rounds) = (mended.clone(), 0);
    let round = move |round: &Round| {
        rounds += 1;
        // Beating on the way to an error must not hide it.
        round.beat();
        match rounds {
            1 => std::panic::resume_unwind(Box::new("on purpose")),
            _ if is_mended.load(SeqCst) => Ok(()),
            _ => Err("connection refused"),
        }
    };
    // Failing is not hanging, so even this setting leaves the process alone.
    let poller = poller().on_stall(OnStall::Abort).spawn(&instance.dog, round).unwrap();
    let stall = instance.wait(Stall);
    assert_eq!(stall.diagnosis().unwrap().cause(), Cause::Failing);
    assert!(
        stall.to_string().contains("in a row; the last error was: connection refused"),
        "{stall}"
    );
    assert!(instance.dog.health().is_live());
    mended.store(true, SeqCst);
    instance.wait(Recovered);
    let stats = instance.stats();
    assert!(stats.panics == 1 && stats.errors > 1 && stats.successes > 0, "{stats:?}");
    poller.stop().unwrap();
    assert_eq!((instance.count(Stall), instance.count(Died)), (1, 0));
}

#[test]
fn the_breaker_opens_and_holds_rounds_back_and_a_stop_does_not_wait_for_it() {
    let instance = Instance::start();
    let poller = poller().breaker(3, 10 * PATIENCE).spawn(&instance.dog, |_| Err("down")).unwrap();
    instance.wait(Stall);
    let stats = instance.stats();
    assert_eq!((stats.breaker, stats.errors), (Breaker::Open, 3));
    poller.stop().unwrap();
}

#[test]
fn a_long_round_that_beats_is_no_stall_and_is_told_of_a_stop() {
    let instance = Instance::start();
    let beats = Arc::new(AtomicU32::new(0));
    let counted = beats.clone();
    let round = move |round: &Round| -> Outcome {
        while !round.should_stop() {
            round.beat();
            counted.fetch_add(1, SeqCst);
            sleep(ms(10));
        }
        counted.store(0, SeqCst);
        Ok(())
    };
    let poller = poller().spawn(&instance.dog, round).unwrap();
    wait_until("two grace periods of beats", || beats.load(SeqCst) > 80);
    poller.stop().unwrap();
    assert_eq!((beats.load(SeqCst), instance.count(Stall)), (0, 0));
}

#[test]
fn a_hang_is_only_reported_by_default_even_when_it_follows_an_error() {
    let instance = Instance::start();
    let mut first = true;
    let round = move |_: &Round| {
        if std::mem::take(&mut first) { Err("once".into()) } else { hang_for_ever() }
    };
    let poller = poller().stop_timeout(ms(20)).spawn(&instance.dog, round).unwrap();
    instance.events.wait("the stack", |event| event.to_string().contains("hang_for_ever"));
    assert!(!instance.dog.health().is_live());
    assert_eq!(instance.stats().restarts, 0);
    poller.stop().unwrap();
}

#[test]
fn a_stuck_thread_is_replaced_and_runs_no_further_round() {
    let instance = Instance::start();
    let (threads, old_rounds) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicU32::new(0)));
    let counted = old_rounds.clone();
    let make = move || {
        let (is_old, counted) = (threads.fetch_add(1, SeqCst) == 0, counted.clone());
        move |round: &Round| -> Outcome {
            if is_old {
                wait_until("the word to stop", || round.should_stop());
                sleep(ms(300));
                counted.fetch_add(1, SeqCst);
            }
            Ok(())
        }
    };
    let poller = poller().on_stall(OnStall::Restart).spawn_with(&instance.dog, make).unwrap();
    instance.wait(Recovered);
    wait_until("the old thread to come back", || old_rounds.load(SeqCst) == 1);
    let successes = instance.stats().successes;
    wait_until("more rounds", || instance.stats().successes > successes + 20);
    assert_eq!((old_rounds.load(SeqCst), instance.stats().restarts), (1, 1));
    assert_eq!([Stall, Restarting, Recovered].map(|kind| instance.count(kind)), [1; 3]);
    poller.stop().unwrap();
}

#[test]
fn the_end_of_the_restart_budget_escalates() {
    let instance = Instance::start();
    let poller = poller()
        .grace(ms(60))
        .on_stall(OnStall::Restart)
        .restart_budget(Budget::new(2, 10 * PATIENCE));
    let poller = poller.spawn_with(&instance.dog, || |_: &Round| hang_for_ever()).unwrap();
    let error = poller.join().unwrap_err().to_string();
    assert_eq!(error, "the poller \"orders\" has spent its budget of 2 restarts in 5m");
    assert_eq!([Stall, GaveUp, Recovered].map(|kind| instance.count(kind)), [3, 1, 0]);
    assert!(!instance.dog.health().is_live());
}

#[test]
fn a_round_that_hangs_behind_an_open_breaker_is_restarted_too() {
    let instance = Instance::start();
    let poller = poller()
        .grace(ms(60))
        .breaker(1, ms(300))
        .on_stall(OnStall::Restart)
        .restart_budget(Budget::new(1, 10 * PATIENCE));
    poller.spawn_with(&instance.dog, || |_: &Round| hang_for_ever()).unwrap();
    instance.wait(GaveUp);
}

#[test]
fn a_poller_with_the_longest_name_tells_a_hung_retry_from_a_failure() {
    let instance = Instance::start();
    let mut first = true;
    let round = move |_: &Round| {
        if std::mem::take(&mut first) { Err("once".into()) } else { hang_for_ever() }
    };
    Poller::new("n".repeat(1024), ms(20)).spawn(&instance.dog, round).unwrap();
    instance.events.wait("the retry", |event| event.watch().ends_with("n (retry)"));
}

#[test]
fn giving_up_can_end_the_process() {
    let mut child = in_child(|| {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        let dog = Watchdog::start().unwrap();
        let poller = poller().on_stall(OnStall::Restart).restart_budget(Budget::new(0, PATIENCE));
        let poller = poller.abort_on_give_up().spawn_with(&dog, || |_: &Round| hang_for_ever());
        poller.unwrap().join().unwrap();
    });
    assert_eq!(child.wait().signal(), Some(Signal::ABORT.as_raw()));
    assert!(child.stderr().contains("heeler: gave_up: \"orders\""), "{}", child.stderr());
}

#[test]
fn a_hang_can_end_the_process() {
    let mut child = in_child(|| {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        let dog = Watchdog::start().unwrap();
        poller().on_stall(OnStall::Abort).spawn(&dog, |_| hang_for_ever()).unwrap().join().unwrap();
    });
    assert_eq!(child.wait().signal(), Some(Signal::ABORT.as_raw()));
    assert!(
        child.stderr().contains("heeler: kill: \"orders\"")
            && child.stderr().contains("hang_for_ever")
    );
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let dog = Watchdog::start().unwrap();
    for (poller, fault) in [
        (Poller::new("orders", ms(0)), "cannot start the poller \"orders\": the period is 0s"),
        (Poller::new("", ms(10)), "a name must have"),
        (poller().grace(ms(20)), "the grace period (20ms) must be longer than the period (20ms)"),
        (poller().breaker(0, ms(10)), "at least 1 failure"),
        (poller().restart_budget(Budget::new(5, ms(0))), "the budget's window is 0s"),
        (poller().on_stall(OnStall::Restart), "start it with spawn_with"),
    ] {
        let error = poller.spawn(&dog, |_| Outcome::Ok(())).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}
