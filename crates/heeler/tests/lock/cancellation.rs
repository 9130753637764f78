//! Callers that give up midway.

use std::thread;
use std::time::{Duration, Instant};

use heeler::lock::blocking::Locks;
use heeler::lock::{Cancel, ErrorKind};
use testkit::proxy::Proxy;
use testkit::redis::Server;
use testkit::{PATIENCE, ms, wait_until};
use tokio::time::{sleep, timeout};

use crate::support::*;

// On one thread the client keeps to one connection, so no handshake waits behind the held replies.
#[tokio::test]
async fn a_lock_granted_after_its_caller_left_is_released() {
    let server = Server::start();
    let proxy = Proxy::start(server.port());
    let lock = async_client(&proxy.url()).await.lock("job").lease(HOUR);
    lock.acquire().await.unwrap().release().await.unwrap();

    let until_key_exists = async |wanted: bool| {
        while server.query::<bool>(&["EXISTS", "job"]) != wanted {
            sleep(ms(5)).await;
        }
    };
    proxy.hold_replies();
    tokio::select! {
        outcome = lock.acquire() => panic!("the reply was held back, yet: {outcome:?}"),
        () = until_key_exists(true) => {}
    }
    proxy.resume();
    timeout(PATIENCE, until_key_exists(false)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn random_cancellations_leave_no_key_no_renewal_and_no_subscription() {
    let (server, witness) = (Server::start(), Witness::start());
    let clients = [witness.client(&server.url()), witness.client(&server.url())];
    let tasks = (0..32).map(|seed| {
        let locks = clients[seed % 2].as_async().clone();
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        tokio::spawn(async move {
            for _ in 0..150 {
                let lock = locks.lock(format!("job {}", rng.u8(..5))).lease(HOUR);
                let turn = async { lock.acquire().await.unwrap().release().await.unwrap() };
                let (yields, pause) = (rng.u32(..40), Duration::from_millis(rng.u64(..3)));
                let impatience = async {
                    for _ in 0..yields {
                        tokio::task::yield_now().await;
                    }
                    if !pause.is_zero() {
                        sleep(pause).await;
                    }
                };
                tokio::select! { () = turn => {}, () = impatience => {} }
            }
        })
    });
    for task in tasks.collect::<Vec<_>>() {
        task.await.unwrap();
    }
    wait_until("every key to go", || server.query::<u32>(&["DBSIZE"]) == 0);
    wait_until("every subscription to go", || info(&server, "pubsub_channels:") == 0);
    let stats = witness.dog.snapshot().locks;
    assert_eq!((stats.held, stats.waiting, stats.lost), (0, 0, 0));
    assert!(stats.acquired > 0);
}

#[tokio::test]
async fn a_lock_kept_for_a_caller_who_leaves_is_announced_to_others() {
    let server = Server::start();
    let (ours, theirs) = (async_client(&server.url()).await, async_client(&server.url()).await);
    for _ in 0..20 {
        let lock = ours.lock("job").lease(HOUR);
        let first = lock.acquire().await.unwrap();
        let (mut second, mut third) = (Box::pin(lock.acquire()), Box::pin(lock.acquire()));
        assert!(timeout(ms(10), &mut second).await.is_err());
        assert!(timeout(ms(10), &mut third).await.is_err());
        first.release().await.unwrap();
        let second = second.await.unwrap();

        let rival = theirs.lock("job");
        let mut rival = Box::pin(rival.acquire());
        assert!(timeout(ms(1), &mut rival).await.is_err());
        second.release().await.unwrap();
        drop(third);
        timeout(PROMPT, rival).await.unwrap().unwrap().release().await.unwrap();
    }
}

#[test]
fn a_cancelled_wait_returns_only_after_its_try_is_taken_back() {
    let server = Server::start();
    let proxy = Proxy::with_delay(server.port(), ms(100));
    let cancel = Cancel::new();
    let lock = client(&proxy.url()).lock("job").lease(HOUR).cancel_on(&cancel);
    let waiter = thread::spawn(move || lock.acquire().map(drop));
    wait_until("the store to grant the lock, or the guard to come and go", || {
        waiter.is_finished() || server.query(&["EXISTS", "job"])
    });
    cancel.cancel();
    let outcome = waiter.join().unwrap().map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(()) | Err(ErrorKind::Cancelled)));
    assert!(!server.query::<bool>(&["EXISTS", "job"]));
}

#[test]
fn another_thread_can_end_a_wait_or_a_connection_attempt() {
    let server = Server::start();
    let _guard = client(&server.url()).lock("job").lease(HOUR).acquire().unwrap();
    let silent = Proxy::start(server.port());
    silent.swallow();
    for url in [server.url(), silent.url()] {
        let locks = Locks::builder(url).timeout(HOUR).build().unwrap().blocking();
        let cancel = Cancel::new();
        let lock = locks.lock("job").cancel_on(&cancel);
        let waiter = thread::spawn(move || kind_of(lock.acquire()));
        thread::sleep(ms(200));
        let cancelled = Instant::now();
        cancel.cancel();
        assert_eq!(waiter.join().unwrap(), ErrorKind::Cancelled);
        assert!(cancelled.elapsed() < PROMPT);
        assert_eq!(kind_of(locks.lock("free").cancel_on(&cancel).acquire()), ErrorKind::Cancelled);
    }
}
