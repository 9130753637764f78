//! Traffic that is cut, swallowed or held back.

use std::thread;
use std::time::Instant;

use heeler::lock::blocking::Locks;
use heeler::lock::{ErrorKind, Loss};
use testkit::proxy::Proxy;
use testkit::redis::Server;
use testkit::{PATIENCE, ms, wait_until};

use crate::support::*;

#[test]
fn a_holder_that_is_cut_off_knows_before_a_rival_enters() {
    let server = Server::start();
    let proxy = Proxy::start(server.port());
    let guard = client(&proxy.url()).lock("job").acquire().unwrap();
    assert_survives(&guard, 1);
    proxy.swallow();
    let hold = guard.hold();
    let told = thread::spawn(move || hold.wait_for_loss(PATIENCE));
    let _rival = client(&server.url()).lock("job").acquire().unwrap();
    assert_eq!(guard.check(), Err(Loss::Unreachable));
    assert_eq!(told.join().unwrap(), Some(Loss::Unreachable));
}

#[test]
fn the_deadline_counts_from_the_request_and_not_from_its_answer() {
    let server = Server::start();
    let proxy = Proxy::start(server.port());
    let lock = client(&proxy.url()).lock("job").expire_after(ms(10_000));
    lock.acquire().unwrap().release().unwrap();
    proxy.hold_replies();
    thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the answer to be held back", || proxy.replies_held() > 0);
            thread::sleep(ms(600));
            proxy.resume();
        });
        let guard = lock.acquire().unwrap();
        let in_store = ms(server.query(&["PTTL", "job"]));
        assert!(guard.time_left() < in_store);
    });
}

#[test]
fn a_short_outage_loses_neither_the_hold_nor_the_waiter() {
    let server = Server::start();
    let proxy = Proxy::start(server.port());
    let lease = ms(4500);
    let guard = client(&proxy.url()).lock("job").lease(lease).acquire().unwrap();
    let rival = client(&proxy.url()).lock("job").lease(HOUR);
    let waiter = thread::spawn(move || rival.acquire().map(drop));
    wait_for_subscribers(&server, "job", 1);
    proxy.swallow();
    wait_until("a renewal to be missed", || guard.time_left() < lease / 2);
    proxy.resume();
    assert!(guard.wait_for_renewal(guard.renewals(), PATIENCE).is_ok());
    guard.release().unwrap();
    waiter.join().unwrap().unwrap();
}

#[test]
fn requests_whose_replies_are_cut_count_once() {
    let server = Server::start();
    let proxy = Proxy::start(server.port());
    let plain = client(&proxy.url()).lock("job").lease(HOUR);
    for (round, lock) in [plain.clone(), plain.fenced()].into_iter().enumerate() {
        // Loads the scripts, so that the requests below do run the first time.
        drop((lock.acquire().unwrap(), lock.acquire().unwrap()));

        proxy.cut_reply_to("EVALSHA");
        let outer = lock.acquire().unwrap();
        proxy.cut_reply_to("EVALSHA");
        let inner = lock.acquire().unwrap();
        assert_eq!(server.query::<Vec<u32>>(&["HVALS", "job"]), [2]);
        proxy.cut_reply_to("EVALSHA");
        inner.release().unwrap();
        assert_eq!(server.query::<Vec<u32>>(&["HVALS", "job"]), [1]);
        proxy.cut_reply_to("EVALSHA");
        outer.release().unwrap();
        assert!(!server.query::<bool>(&["EXISTS", "job"]));
        assert_eq!(proxy.replies_cut(), 4 * (round + 1));
    }
}

#[test]
fn a_release_just_before_the_subscription_is_not_missed() {
    let server = Server::start();
    let proxy = Proxy::start(server.port());
    let guard = client(&server.url()).lock("job").lease(HOUR).acquire().unwrap();
    let rival = client(&proxy.url()).lock("job");
    assert!(rival.try_acquire().unwrap().is_none());

    proxy.hold_replies();
    let waiter = thread::spawn(move || rival.acquire().map(drop));
    wait_until("the refusal to be on its way", || proxy.replies_held() > 0);
    guard.release().unwrap();
    let released = Instant::now();
    proxy.resume();
    waiter.join().unwrap().unwrap();
    assert!(released.elapsed() < PROMPT);
}

#[test]
fn a_release_while_the_subscriber_is_down_is_not_missed() {
    let server = Server::start();
    let proxy = Proxy::start(server.port());
    let guard = client(&server.url()).lock("job").lease(HOUR).acquire().unwrap();
    let rival = client(&proxy.url()).lock("job").lease(HOUR);
    let waiter = thread::spawn(move || rival.acquire().map(drop));
    wait_for_subscribers(&server, "job", 1);

    proxy.swallow();
    guard.release().unwrap();
    let released = Instant::now();
    proxy.resume();
    waiter.join().unwrap().unwrap();
    assert!(released.elapsed() < PROMPT);
}

#[test]
fn a_silent_or_dead_store_is_unreachable_and_never_busy() {
    let mut server = Server::start();
    let proxy = Proxy::start(server.port());
    let _guard = client(&server.url()).lock("job").lease(HOUR).acquire().unwrap();
    let settings = || Locks::builder(proxy.url()).timeout(ms(700));
    let lock = settings().connect_blocking().unwrap().lock("job");

    let bounded = lock.clone().wait(ms(2000));
    let waiter = thread::spawn(move || kind_of(bounded.acquire()));
    wait_for_subscribers(&server, "job", 1);
    proxy.swallow();
    assert_eq!(kind_of(settings().connect_blocking()), ErrorKind::Unreachable);
    assert_eq!(kind_of(lock.try_acquire()), ErrorKind::Unreachable);
    assert_eq!(waiter.join().unwrap(), ErrorKind::Unreachable);

    wait_until("the waiter's subscription to be forgotten", || {
        proxy.cut();
        info(&server, "pubsub_channels:") == 0
    });
    let lock = client(&server.url()).lock("job");
    let unbounded = lock.clone();
    let waiter = thread::spawn(move || kind_of(unbounded.acquire()));
    wait_for_subscribers(&server, "job", 1);
    server.stop();
    assert_eq!(waiter.join().unwrap(), ErrorKind::Unreachable);
    assert_eq!(kind_of(lock.acquire()), ErrorKind::Unreachable);
    assert_eq!(kind_of(lock.is_locked()), ErrorKind::Unreachable);
}
