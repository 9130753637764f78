//! What a poller's troubles look like at a webhook.

use std::thread::sleep;

use heeler::alert::Sink;
use heeler::lock::Locks;
use heeler::poller::{OnStall, Poller, PollerThread, Round};
use heeler::restart::Budget;
use heeler::{Log, Watchdog};
use testkit::http::{Recorder, Reply};
use testkit::redis::Server;
use testkit::{PATIENCE, ms, wait_until};

use crate::{Outcome, hang_for_ever};

fn alerting(hook: &Recorder) -> Watchdog {
    let sink = Sink::new("webhook", &hook.url("/")).unwrap();
    Watchdog::builder().log(Log::Off).alert(sink).flush_timeout(PATIENCE).start().unwrap()
}

fn slow_hook() -> Recorder {
    Recorder::answering(|_| {
        sleep(ms(500));
        Reply::new(200, "")
    })
}

fn has_heard(hook: &Recorder, field: &str, word: &str) -> bool {
    hook.requests().iter().any(|request| request.json()[field] == word)
}

fn healthy(poller: Poller, dog: &Watchdog) -> PollerThread {
    poller.grace(PATIENCE).spawn(dog, |_| Outcome::Ok(())).unwrap()
}

fn doomed(dog: &Watchdog) -> PollerThread {
    let poller = Poller::new("orders", ms(100)).on_stall(OnStall::Restart);
    let poller = poller.restart_budget(Budget::new(0, PATIENCE));
    poller.spawn_with(dog, || |_: &Round| hang_for_ever()).unwrap()
}

#[test]
fn giving_up_is_told_before_join_returns_as_main_may_then_end() {
    let hook = slow_hook();
    let poller = doomed(&alerting(&hook));
    poller.join().unwrap_err();
    assert!(has_heard(&hook, "event", "gave_up"));
}

#[test]
fn a_running_poller_does_not_keep_the_last_handle_from_flushing() {
    let hook = slow_hook();
    let dog = alerting(&hook);
    let _poller = healthy(Poller::new("orders", ms(20)), &dog);
    ["first", "second"].map(|name| dog.watch(name, PATIENCE)).into_iter().for_each(drop);
    drop(dog);
    assert!(has_heard(&hook, "watch", "second"));
}

#[test]
fn a_new_poller_resolves_the_alert_of_one_that_gave_up() {
    let hook = Recorder::start();
    let dog = alerting(&hook);
    doomed(&dog).join().unwrap_err();
    let _poller = healthy(Poller::new("orders", ms(20)), &dog);
    wait_until("the resolve", || has_heard(&hook, "status", "resolved"));
}

#[test]
fn standing_by_resolves_the_loss_of_a_lock_of_another_name() {
    let (server, hook) = (Server::start(), Recorder::start());
    let dog = alerting(&hook);
    let locks = Locks::builder(server.url()).lease(ms(1500)).watchdog(&dog).build().unwrap();
    let _poller = healthy(Poller::new("copier", ms(20)).lock(locks.lock("orders")), &dog);
    wait_until("a round", || dog.snapshot().pollers[0].successes > 0);
    let steal = "redis.call('DEL', 'orders'); redis.call('HSET', 'orders', 'thief', 1)";
    server.query::<()>(&["EVAL", steal, "0"]);
    hook.wait_for_event("lock_lost");
    wait_until("the resolve", || has_heard(&hook, "status", "resolved"));
}
