//! One suite, run on every kind of server.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use heeler::lock::blocking::Locks;
use heeler::lock::{ErrorKind, Loss, Owner};
use testkit::redis::{Certificates, Cluster, Sentinels, Server, Setup};
use testkit::{PATIENCE, ms};

use crate::support::{HOUR, LEASE, PROMPT, assert_survives, client, kind_of};

#[test]
fn redis() {
    let server = Server::start();
    conform(&server.url());
    let keys: Vec<String> = server.query(&["KEYS", "*"]);
    assert_eq!(keys, ["redisson_lock_token:{fenced}"], "plain locks leave no key behind");
}

#[test]
fn redis_sentinel() {
    let group = Sentinels::start();
    conform(&group.url());
}

#[test]
fn redis_cluster() {
    let cluster = Cluster::start();
    conform(&cluster.url());
}

#[test]
fn valkey() {
    let server = Setup::valkey().start();
    conform(&server.url());
}

#[test]
fn valkey_sentinel() {
    let group = Sentinels::start_with(&Setup::valkey());
    conform(&group.url());
}

#[test]
fn valkey_cluster() {
    let cluster = Cluster::start_with(&Setup::valkey(), 3);
    conform(&cluster.url());
}

#[test]
fn client_certificate_and_password() {
    let tls = Certificates::generate();
    let server = Setup::redis().tls(&tls).password("hunter2").line("tls-auth-clients yes").start();
    let (cert, key) = (tls.certificate(), tls.key());
    conform(&format!("{}&cert={}&key={}", server.url(), cert.display(), key.display()));
}

#[test]
fn sentinel_with_tls_and_passwords() {
    let setup = Setup::redis().tls(&Certificates::generate()).password("hunter2");
    let group = Sentinels::start_with(&setup);
    let url = group.url();
    group.sentinel.query::<()>(&["ACL", "SETUSER", "default", ">other"]);
    assert_eq!(kind_of(Locks::connect(&url)), ErrorKind::Denied);
    conform(&format!("{url}&sentinel_password=other"));
}

#[test]
fn cluster_with_tls_and_password() {
    let setup = Setup::redis().tls(&Certificates::generate()).password("hunter2");
    let cluster = Cluster::start_with(&setup, 3);
    conform(&cluster.url());
}

#[test]
fn documented_acl_user_with_database_and_prefix() {
    let manual = include_str!("../../../../docs/locks.md");
    let (_, rule) = manual.split_once("ACL SETUSER ").unwrap();
    let rule = rule.split_once("```").unwrap().0.split_whitespace();
    let server = Server::start();
    server.query::<()>(&["ACL", "SETUSER"].into_iter().chain(rule).collect::<Vec<_>>());
    conform(&format!("redis://shop:PASSWORD@127.0.0.1:{}/3?prefix=shop:", server.port()));
    let keyspace: String = server.query(&["INFO", "keyspace"]);
    assert!(keyspace.contains("db3:keys=1,") && !keyspace.contains("db0"), "{keyspace}");
    assert_eq!(server.query::<Vec<redis::Value>>(&["ACL", "LOG"]), []);
}

/// Runs every scenario at once, each on its own names, with two clients that share the store.
fn conform(url: &str) {
    let (ours, theirs) = (client(url), client(url));
    thread::scope(|scope| {
        for scenario in [
            is_locked_exactly_while_held,
            a_thread_reenters,
            an_owner_reenters_and_a_task_does_not,
            a_short_reentry_leaves_the_outer_hold_renewed,
            a_fixed_lease_is_kept_through_reentry_and_then_forgotten,
            a_fixed_lease_expires_under_its_holder,
            a_bounded_wait_ends_busy,
            a_release_wakes_a_waiter,
            a_forced_release_wakes_a_waiter_and_tells_the_holder,
            tokens_rise,
            holders_never_overlap,
            held_locks_are_listed,
            marks_end_by_the_stores_clock,
        ] {
            let (ours, theirs) = (&ours, &theirs);
            scope.spawn(move || scenario(ours, theirs));
        }
    });
}

fn is_locked_exactly_while_held(ours: &Locks, theirs: &Locks) {
    let (lock, rival) = (ours.lock("plain 订单"), theirs.lock("plain 订单"));
    for round in 0..6 {
        let guard = lock.acquire().unwrap();
        assert!(lock.is_held().unwrap() && rival.is_locked().unwrap());
        assert!(!rival.is_held().unwrap() && rival.try_acquire().unwrap().is_none());
        thread::scope(|scope| {
            scope.spawn(|| assert!(!lock.is_held().unwrap() && lock.is_locked().unwrap()));
            scope.spawn(|| assert!(lock.try_acquire().unwrap().is_none()));
        });
        if round % 2 == 0 {
            guard.release().unwrap()
        } else {
            drop(guard)
        }
        assert!(!lock.is_held().unwrap() && !rival.is_locked().unwrap());
        assert_eq!(lock.remaining().unwrap(), None);
    }
}

fn a_thread_reenters(ours: &Locks, theirs: &Locks) {
    let lock = ours.lock("nested");
    assert_eq!(lock.hold_count().unwrap(), 0);
    let outer = lock.acquire().unwrap();
    assert_eq!(lock.hold_count().unwrap(), 1);
    let inner = ours.lock("nested").try_acquire().unwrap().unwrap();
    assert_eq!(lock.hold_count().unwrap(), 2);
    outer.release().unwrap();
    assert_eq!(lock.hold_count().unwrap(), 1);
    assert!(theirs.lock("nested").try_acquire().unwrap().is_none());
    assert_survives(&inner, 1);
    drop(inner);
    assert_eq!(lock.hold_count().unwrap(), 0);
    assert!(!lock.is_locked().unwrap());
}

#[tokio::main(flavor = "current_thread")]
async fn an_owner_reenters_and_a_task_does_not(ours: &Locks, _: &Locks) {
    let anyone = ours.as_async().lock("owned");
    let owned = anyone.clone().owner(&Owner::new());
    let (first, second) = tokio::join!(owned.acquire(), owned.acquire());
    assert_eq!(owned.hold_count().await.unwrap(), 2);
    assert!(anyone.try_acquire().await.unwrap().is_none());
    assert!(anyone.clone().owner(&Owner::new()).try_acquire().await.unwrap().is_none());
    drop((first.unwrap(), second.unwrap()));

    let guard = anyone.try_acquire().await.unwrap().expect("a drop takes effect in order");
    assert!(anyone.try_acquire().await.unwrap().is_none());
    guard.release().await.unwrap();
}

fn a_short_reentry_leaves_the_outer_hold_renewed(ours: &Locks, _: &Locks) {
    let lock = ours.lock("short inside");
    let outer = lock.acquire().unwrap();
    let inner = lock.clone().expire_after(ms(20)).acquire().unwrap();
    assert!(lock.remaining().unwrap().unwrap() > ms(20));
    assert_survives(&outer, 1);
    inner.release().unwrap();
    assert_survives(&outer, 1);
    outer.release().unwrap();
}

fn a_fixed_lease_is_kept_through_reentry_and_then_forgotten(ours: &Locks, _: &Locks) {
    let lock = ours.lock("fixed");
    let fixed = lock.clone().expire_after(HOUR);
    let outer = fixed.acquire().unwrap();
    let (second, renewed) = (fixed.acquire().unwrap(), lock.acquire().unwrap());
    assert_survives(&renewed, 1);
    drop((second, renewed));
    assert!(lock.remaining().unwrap().unwrap() > HOUR - PATIENCE);
    outer.release().unwrap();
    let _guard = lock.acquire().unwrap();
    assert!(lock.remaining().unwrap().unwrap() <= LEASE);
}

fn a_fixed_lease_expires_under_its_holder(ours: &Locks, theirs: &Locks) {
    let started = Instant::now();
    let guard = ours.lock("expiring").expire_after(LEASE).acquire().unwrap();
    let rival = theirs.lock("expiring").wait(LEASE + PROMPT).acquire().unwrap();
    assert_eq!(guard.check(), Err(Loss::Expired));
    assert!((LEASE..LEASE + PROMPT).contains(&started.elapsed()));
    assert_eq!(kind_of(guard.release()), ErrorKind::Lost);
    rival.release().unwrap();
}

fn a_bounded_wait_ends_busy(ours: &Locks, theirs: &Locks) {
    let _guard = ours.lock("kept").lease(HOUR).acquire().unwrap();
    let started = Instant::now();
    assert_eq!(kind_of(theirs.lock("kept").wait(ms(400)).acquire()), ErrorKind::Busy);
    assert!((ms(400)..PROMPT).contains(&started.elapsed()));
}

/// Runs `free` once a waiter has settled down, and checks that the waiter is woken.
fn assert_wakes(waiter: &Locks, name: &str, free: impl FnOnce()) {
    thread::scope(|scope| {
        let waiting = scope.spawn(|| drop(waiter.lock(name).acquire().unwrap()));
        thread::sleep(LEASE);
        assert!(!waiting.is_finished());
        free();
        let freed = Instant::now();
        waiting.join().unwrap();
        assert!(freed.elapsed() < PROMPT);
    });
}

fn a_release_wakes_a_waiter(ours: &Locks, theirs: &Locks) {
    let guard = ours.lock("{tagged} wake").lease(HOUR).acquire().unwrap();
    assert_wakes(theirs, guard.hold().name(), || guard.release().unwrap());
}

fn a_forced_release_wakes_a_waiter_and_tells_the_holder(ours: &Locks, theirs: &Locks) {
    let guard = ours.lock("forced").expire_after(HOUR).acquire().unwrap();
    assert_wakes(theirs, "forced", || assert!(theirs.lock("forced").force_release().unwrap()));
    assert_eq!(guard.wait_for_loss(PROMPT), Some(Loss::Removed));
    assert_eq!(kind_of(guard.release()), ErrorKind::Lost);
    assert!(!theirs.lock("forced").force_release().unwrap());
}

fn tokens_rise(ours: &Locks, theirs: &Locks) {
    let mut last = 0;
    for locks in [ours, theirs, ours, ours, theirs] {
        let guard = locks.lock("fenced").fenced().acquire().unwrap();
        assert!(guard.token().unwrap() > last);
        last = guard.token().unwrap();
        assert_eq!(locks.lock("fenced").fenced().acquire().unwrap().token(), Some(last));
    }
    let plain = ours.lock("fenced").acquire().unwrap();
    assert_eq!(plain.token(), None);
    assert!(ours.lock("fenced").fenced().acquire().unwrap().token().unwrap() > last);
}

fn holders_never_overlap(ours: &Locks, theirs: &Locks) {
    let turns = AtomicU32::new(0);
    thread::scope(|scope| {
        for locks in [ours, theirs].repeat(4) {
            scope.spawn(|| {
                for _ in 0..25 {
                    let guard = locks.lock("counter").lease(HOUR).acquire().unwrap();
                    let before = turns.load(SeqCst);
                    thread::sleep(Duration::from_micros(100));
                    turns.store(before + 1, SeqCst);
                    guard.release().unwrap();
                }
            });
        }
    });
    assert_eq!(turns.into_inner(), 200);
}

fn held_locks_are_listed(ours: &Locks, theirs: &Locks) {
    let names: Vec<_> = (0..9).map(|index| format!("listed {index}")).collect();
    let _guards: Vec<_> = names.iter().map(|name| ours.lock(name).acquire().unwrap()).collect();
    let listed = theirs.list().unwrap().into_iter().map(|status| status.name);
    assert_eq!(listed.filter(|name| name.starts_with("listed")).collect::<Vec<_>>(), names);
}

fn marks_end_by_the_stores_clock(ours: &Locks, theirs: &Locks) {
    let unmarked = ours.read_mark("nightly").unwrap();
    assert_eq!(unmarked.ends, None);
    ours.write_mark("nightly", unmarked.now + HOUR).unwrap();
    let ends = theirs.read_mark("nightly").unwrap().ends.unwrap();
    assert!((unmarked.now + HOUR).duration_since(ends).unwrap() < ms(1));
    ours.write_mark("nightly", UNIX_EPOCH).unwrap();
    assert_eq!(theirs.read_mark("nightly").unwrap().ends, None);

    ours.write_mark("nightly", ours.read_mark("nightly").unwrap().now + ms(200)).unwrap();
    testkit::wait_until("the mark to end", || theirs.read_mark("nightly").unwrap().ends.is_none());
}
