//! Many waiters, and whose turn it is.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use futures_util::future::join_all;
use heeler::lock::ErrorKind;
use testkit::redis::{Cluster, Server, Setup};
use testkit::{PATIENCE, ms, wait_until};

use crate::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn waiting_on_ten_thousand_names_takes_few_connections() {
    let server = Server::start();
    let (ours, theirs) = (async_client(&server.url()).await, async_client(&server.url()).await);
    let names: Vec<_> = (0..10_000).map(|index| format!("job {index}")).collect();
    let take_all = |locks: &heeler::lock::Locks| {
        let locks = names.iter().map(|name| locks.lock(name).lease(HOUR));
        join_all(locks.map(|lock| tokio::spawn(async move { lock.acquire().await.unwrap() })))
    };
    let guards = take_all(&ours).await;
    let waiters = take_all(&theirs);
    wait_until("every name to be subscribed", || info(&server, "pubsub_channels:") == 10_000);
    assert!(info(&server, "connected_clients:") <= 10);

    drop(guards);
    assert!(waiters.await.iter().all(Result::is_ok));
    wait_until("every subscription to go", || info(&server, "pubsub_channels:") == 0);
}

#[test]
fn a_waiter_does_not_poll() {
    let server = Server::start();
    let _guard = client(&server.url()).lock("job").lease(HOUR).acquire().unwrap();
    let rival = client(&server.url()).lock("job").wait(ms(3000));
    assert_eq!(kind_of(rival.acquire()), ErrorKind::Busy);
    // One try each at the start, on subscribing and at the limit, and one to spare.
    assert!(info(&server, "cmdstat_hexists:calls=") <= 4);
}

#[tokio::test]
async fn tries_at_one_name_in_one_batch_have_one_winner() {
    let server = Server::start();
    let lock = async_client(&server.url()).await.lock("job");
    for lock in [lock.clone(), lock.fenced()] {
        let outcomes = join_all((0..25).map(|_| lock.try_acquire())).await;
        assert_eq!(outcomes.iter().filter(|it| it.as_ref().unwrap().is_some()).count(), 1);
    }
}

#[tokio::test]
async fn each_lock_in_a_batch_gets_its_own_outcome_and_lease_with_or_without_copy() {
    for setup in [Setup::redis(), Setup::valkey(), Setup::redis().line("rename-command COPY \"\"")]
    {
        let server = setup.start();
        let (ours, theirs) = (async_client(&server.url()).await, async_client(&server.url()).await);
        let rival = theirs.lock("2").lease(HOUR).acquire().await.unwrap();
        server.query::<()>(&["SET", "4", "text"]);
        let lease = |index: u32| HOUR * (1 + index / 6);
        let batch: Vec<_> = (0..12).map(|it| ours.lock(it.to_string()).lease(lease(it))).collect();
        let mut guards = Vec::new();
        for (index, outcome) in (0..).zip(join_all(batch.iter().map(|it| it.try_acquire())).await) {
            match index {
                2 => assert!(outcome.unwrap().is_none()),
                4 => assert_eq!(kind_of(outcome), ErrorKind::WrongType),
                _ => {
                    let left = ms(server.query(&["PTTL", &index.to_string()]));
                    assert!((lease(index) - PATIENCE..=lease(index)).contains(&left));
                    guards.push(outcome.unwrap().unwrap());
                }
            }
        }
        for outcome in join_all(guards.into_iter().chain([rival]).map(|it| it.release())).await {
            outcome.unwrap();
        }
        assert_eq!(server.query::<Vec<String>>(&["KEYS", "*"]), ["4"]);
    }
}

#[test]
fn a_cluster_can_keep_announcements_off_its_bus() {
    let cluster = Cluster::start_with(&Setup::redis(), 2);
    let (url, home) =
        (cluster.url() + "?channels=sharded", &cluster.masters[cluster.owner_of("job")]);
    let guard = client(&url).lock("job").lease(HOUR).acquire().unwrap();
    let rival = client(&url).lock("job");
    let waiter = thread::spawn(move || rival.acquire().map(drop));
    wait_until("the waiter's second try", || info(home, "cmdstat_hexists:calls=") >= 2);
    guard.release().unwrap();
    let released = Instant::now();
    waiter.join().unwrap().unwrap();
    assert!(released.elapsed() < PROMPT);
    assert_eq!(info(home, "cmdstat_publish:calls="), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn busy_clients_exclude_each_other_and_all_get_turns() {
    let server = Server::start();
    let is_inside = Arc::new(AtomicBool::new(false));
    let total = Arc::new(AtomicU32::new(0));
    let mut clients = Vec::new();
    for tasks in [1, 8, 8] {
        clients.push((async_client(&server.url()).await.lock("job").lease(HOUR), tasks));
    }
    let clients = clients.into_iter().map(|(lock, tasks)| {
        join_all((0..tasks).map(|_| {
            let (lock, is_inside, total) = (lock.clone(), is_inside.clone(), total.clone());
            tokio::spawn(async move {
                let mut turns = 0;
                while total.fetch_add(1, SeqCst) < 4000 {
                    let guard = lock.acquire().await.unwrap();
                    assert!(!is_inside.swap(true, SeqCst));
                    tokio::task::yield_now().await;
                    is_inside.store(false, SeqCst);
                    guard.release().await.unwrap();
                    turns += 1;
                }
                turns
            })
        }))
    });
    for tasks in join_all(clients).await {
        assert!(tasks.into_iter().map(Result::unwrap).sum::<u32>() > 20);
    }
}

#[test]
fn forty_clients_each_get_one_turn_alone() {
    let (server, is_inside) = (Server::start(), AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 0..40 {
            scope.spawn(|| {
                let guard = client(&server.url()).lock("job").lease(HOUR).acquire().unwrap();
                assert!(!is_inside.swap(true, SeqCst));
                thread::sleep(ms(5));
                is_inside.store(false, SeqCst);
                guard.release().unwrap();
            });
        }
    });
}

#[test]
fn a_client_that_yields_lets_a_waiting_rival_go_first() {
    let server = Server::start();
    let lock = client(&server.url()).lock("job").lease(HOUR);
    lock.acquire().unwrap().release_and_yield(HOUR).unwrap();
    let guard = lock.try_acquire().unwrap().expect("with nobody waiting there is no head start");

    let rival = client(&server.url()).lock("job");
    let waiter = thread::spawn(move || rival.acquire().unwrap().release().unwrap());
    wait_for_subscribers(&server, "job", 1);
    guard.release_and_yield(ms(2000)).unwrap();
    assert!(lock.try_acquire().unwrap().is_none());
    let _guard = lock.acquire().unwrap();
    assert!(waiter.is_finished());
}

#[test]
fn a_head_start_ends_once_a_rival_has_used_it() {
    let server = Server::start();
    let lock = client(&server.url()).lock("job").lease(HOUR);
    let guard = lock.acquire().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let guard = client(&server.url()).lock("job").acquire().unwrap();
            wait_for_subscribers(&server, "job", 0);
            server.query::<()>(&["SET", "taken", "1"]);
            wait_for_subscribers(&server, "job", 1);
            guard.release_and_yield(HOUR).unwrap();
        });
        wait_for_subscribers(&server, "job", 1);
        guard.release_and_yield(HOUR).unwrap();
        wait_until("the rival to take the lock", || server.query(&["EXISTS", "taken"]));
        drop(lock.wait(PATIENCE).acquire().unwrap());
    });
}

#[test]
fn a_foreign_holder_without_an_expiry_is_waited_for() {
    let server = Server::start();
    server.query::<()>(&["HSET", "job", "0b0e9a3c-5f0c-4c60-9d1e-0a6b1f6f3a11:1", "1"]);
    let lock = client(&server.url()).lock("job").fenced();
    assert_eq!(kind_of(lock.clone().wait(ms(100)).acquire()), ErrorKind::Busy);
    assert_eq!(lock.remaining().unwrap(), Some(std::time::Duration::MAX));
    assert!(lock.force_release().unwrap());
    assert!(lock.try_acquire().unwrap().is_some());
}
