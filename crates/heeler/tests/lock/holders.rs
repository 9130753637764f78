//! Holders that panic, hang, freeze or exit.

use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::Instant;

use heeler::EventKind;
use heeler::lock::{self, ErrorKind, Loss};
use rustix::process::Signal;
use testkit::child::{Process, role, this_test_as};
use testkit::redis::Server;
use testkit::{PATIENCE, ms, wait_until};

use crate::support::*;

#[test]
fn a_panic_releases() {
    let server = Server::start();
    let lock = client(&server.url()).lock("job").lease(HOUR);
    let holder = lock.clone();
    let outcome = thread::spawn(move || {
        let _guard = holder.acquire().unwrap();
        std::panic::resume_unwind(Box::new("on purpose"));
    });
    assert!(outcome.join().is_err());
    assert!(lock.try_acquire().unwrap().is_some());
}

#[tokio::test]
async fn an_aborted_task_releases() {
    let server = Server::start();
    let lock = async_client(&server.url()).await.lock("job").lease(HOUR);
    let guard = lock.acquire().await.unwrap();
    let hold = guard.hold();
    let task = tokio::spawn(async move { guard.while_held(std::future::pending::<()>()).await });
    tokio::task::yield_now().await;
    task.abort();
    assert_eq!(hold.lost().await, Loss::Released);
    drop(async_client(&server.url()).await.lock("job").wait(PROMPT).acquire().await.unwrap());
}

#[test]
fn a_holder_keeps_the_lock_while_it_beats_and_loses_it_when_it_hangs() {
    let (server, witness) = (Server::start(), Witness::start());
    let (locks, rival) = (witness.client(&server.url()), client(&server.url()).lock("job"));
    let (grace, lease) = (ms(1000), ms(900));
    let watch = witness.dog.watch("job", grace).unwrap();
    let guard = locks.lock("job").lease(lease).bound_to(&watch).acquire().unwrap();
    let started = Instant::now();
    while started.elapsed() < lease * 10 {
        watch.beat();
        assert!(rival.try_acquire().unwrap().is_none());
        thread::sleep(ms(100));
    }

    let hung = Instant::now();
    let successor = rival.acquire().unwrap();
    assert_eq!(guard.check(), Err(Loss::Stalled));
    assert!(hung.elapsed() < grace + lease + PROMPT);
    assert_eq!(witness.saw(EventKind::LockLost), [format!("job: was lost: {}", Loss::Stalled)]);

    drop((guard, successor));
    assert_eq!(witness.saw(EventKind::LockAcquired).len(), 0);
    let _guard = locks.lock("job").fenced().acquire().unwrap();
    assert_eq!(witness.saw(EventKind::LockAcquired).len(), 1);
    let stats = witness.dog.snapshot().locks;
    assert_eq!((stats.held, stats.acquired, stats.lost, stats.waiting), (1, 2, 1, 0));
    assert!(&*stats.sample[0].name == "job" && stats.sample[0].token.is_some());
    watch.finish();
}

#[test]
fn beats_that_resume_in_time_keep_the_lock() {
    let (server, witness) = (Server::start(), Witness::start());
    let watch = witness.dog.watch("job", ms(100)).unwrap();
    let lock = client(&server.url()).lock("job").lease(ms(3000)).bound_to(&watch);
    let guard = lock.acquire().unwrap();
    wait_until("a renewal to be left out", || guard.time_left() < ms(1700));
    assert_eq!(guard.renewals(), 0);
    wait_until("renewal to resume", || {
        watch.beat();
        guard.renewals() > 0
    });
    guard.release().unwrap();
    watch.finish();
}

#[test]
fn a_watch_that_ends_stops_renewal_and_reentry_does_not_restart_it() {
    let (server, witness) = (Server::start(), Witness::start());
    let watch = witness.dog.watch("job", HOUR).unwrap();
    let lock = client(&server.url()).lock("job");
    let guard = lock.clone().bound_to(&watch).acquire().unwrap();
    watch.finish();
    wait_until("the hold to end", || lock.acquire().is_ok() && guard.check().is_err());
    assert_eq!(guard.check(), Err(Loss::WatchEnded));
}

#[tokio::test]
async fn renewal_goes_on_while_the_runtime_is_blocked() {
    let server = Server::start();
    let guard = async_client(&server.url()).await.lock("job").acquire().await.unwrap();
    assert_survives(&guard, 2);
    assert!(server.query::<bool>(&["EXISTS", "job"]));
    guard.release().await.unwrap();
}

#[test]
fn a_stuck_runtime_holds_up_no_other_caller() {
    let server = Server::start();
    let locks = client(&server.url());
    let guard = locks.lock("job").lease(HOUR).acquire().unwrap();
    let stuck = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let first_in_line = locks.as_async().lock("job");
    stuck.spawn(async move { first_in_line.acquire().await });
    stuck.block_on(async { tokio::time::sleep(ms(300)).await });
    wait_for_subscribers(&server, "job", 1);

    guard.release().unwrap();
    locks.lock("other").acquire().unwrap().release().unwrap();
    locks.lock("job").acquire().unwrap().release().unwrap();
}

#[test]
fn a_frozen_holder_finds_the_lock_lost_at_its_first_check() {
    if let Some(url) = role() {
        let guard = client(&url).lock("job").acquire().unwrap();
        let acquired = Instant::now();
        rustix::process::kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
        // The signal may take a moment to reach this thread.
        while acquired.elapsed() < LEASE {}
        println!("lost: {}", guard.check().is_err());
        return;
    }
    let server = Server::start();
    let mut holder = Process::spawn(&mut this_test_as(&server.url()));
    wait_until("the holder to lock", || server.query(&["EXISTS", "job"]));
    let rival = client(&server.url()).lock("job").acquire().unwrap();
    holder.signal(Signal::CONT);
    assert!(holder.wait().success() && holder.stdout().contains("lost: true"));
    rival.release().unwrap();
}

#[test]
fn a_killed_holders_lock_expires() {
    if let Some(url) = role() {
        let _guard = client(&url).lock("job").acquire().unwrap();
        return thread::sleep(PATIENCE);
    }
    let server = Server::start();
    let mut holder = Process::spawn(&mut this_test_as(&server.url()));
    wait_until("the holder to lock", || server.query(&["EXISTS", "job"]));
    holder.signal(Signal::KILL);
    drop(client(&server.url()).lock("job").wait(LEASE + PROMPT).acquire().unwrap());
}

#[test]
fn the_end_of_main_releases() {
    static LOCKS: LazyLock<lock::Locks> =
        LazyLock::new(|| lock::Locks::builder(role().unwrap()).lease(HOUR).build().unwrap());

    #[tokio::main]
    async fn main() {
        let _in_main = LOCKS.lock("in main").acquire().await.unwrap();
        let in_task = LOCKS.lock("in a task").acquire().await.unwrap();
        tokio::spawn(async move { in_task.lost().await });
    }

    if role().is_some() {
        drop(LOCKS.blocking().lock("blocking").acquire().unwrap());
        main();
        std::process::exit(0);
    }
    let server = Server::start();
    assert!(Process::spawn(&mut this_test_as(&server.url())).wait().success());
    assert_eq!(info(&server, "cmdstat_hset:calls="), 3);
    assert_eq!(server.query::<u32>(&["DBSIZE"]), 0);
}

#[test]
fn an_old_guard_leaves_a_new_hold_of_its_name_alone() {
    let server = Server::start();
    let lock = client(&server.url()).lock("job");
    let old = lock.acquire().unwrap();
    server.query::<()>(&["DEL", "job"]);
    let new = lock.acquire().unwrap();
    assert_eq!(old.check(), Err(Loss::Removed));
    drop(old);
    assert_survives(&new, 2);
    assert_eq!(lock.hold_count().unwrap(), 1);
}

#[tokio::test]
async fn work_is_dropped_when_the_key_is_deleted() {
    let server = Server::start();
    let guard = async_client(&server.url()).await.lock("job").acquire().await.unwrap();
    assert_eq!(guard.while_held(async { 7 }).await, Ok(7));
    server.query::<()>(&["DEL", "job"]);
    let renewals = guard.renewals();
    assert_eq!(guard.while_held(std::future::pending::<()>()).await, Err(Loss::Removed));
    assert!(guard.renewals() <= renewals + 1, "the next renewal finds out");
    assert_eq!(guard.while_held(async { unreachable!() }).await, Err::<(), _>(Loss::Removed));
    assert_eq!(kind_of(guard.release().await), ErrorKind::Lost);
}

#[test]
fn a_hold_taken_amid_quick_turns_is_renewed() {
    let server = Server::start();
    let lock = client(&server.url()).lock("job");
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| (0..200).for_each(|_| drop(lock.try_acquire().unwrap())));
        }
        assert_survives(&lock.acquire().unwrap(), 1);
    });
}

#[tokio::test]
async fn blocking_calls_work_inside_a_runtime() {
    let server = Server::start();
    let lock = client(&server.url()).lock("job");
    let (outer, inner) = (lock.acquire().unwrap(), lock.acquire().unwrap());
    assert_eq!(lock.hold_count().unwrap(), 2);
    inner.release().unwrap();
    drop(outer);
    assert!(!server.query::<bool>(&["EXISTS", "job"]));
}

#[test]
fn a_guard_outlives_the_runtime_and_the_client_that_took_it() {
    let server = Server::start();
    let (sender, guard) = mpsc::channel();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        sender.send(async_client(&server.url()).await.lock("job").acquire().await).unwrap();
    });
    let guard = guard.recv().unwrap().unwrap();
    assert_survives(&guard, 1);
    drop(guard);
    assert!(!server.query::<bool>(&["EXISTS", "job"]));
    wait_until("the client to hang up", || info(&server, "connected_clients:") == 1);
}
