//! Restarts, replicas, failovers and moving slots.

use std::thread;
use std::time::{Duration, Instant};

use heeler::lock::blocking::Locks;
use heeler::lock::{ErrorKind, Loss};
use testkit::redis::{Cluster, Sentinels, Server, Setup};
use testkit::{PATIENCE, ms, wait_until};

use crate::support::*;

/// Longer than a forced failover takes.
const FAILOVER_LEASE: Duration = ms(5000);

/// A holder keeps `name` through `fail_over` for three leases, and its release wakes a waiter.
fn assert_held_through(url: &str, name: &str, fail_over: impl FnOnce()) {
    let guard = client(url).lock(name).lease(FAILOVER_LEASE).fenced().acquire().unwrap();
    let rival = client(url).lock(name).lease(HOUR).fenced();
    assert!(rival.try_acquire().unwrap().is_none());
    let waiter = thread::spawn(move || rival.acquire().unwrap().token());
    thread::sleep(ms(300));
    fail_over();
    assert_eq!(guard.wait_for_loss(FAILOVER_LEASE * 3), None);
    assert!(!waiter.is_finished());
    let token = guard.token();
    guard.release().unwrap();
    assert!(waiter.join().unwrap() > token);
}

#[test]
fn a_hold_survives_a_sentinel_failover() {
    let mut group = Sentinels::start();
    assert_held_through(&group.url(), "job", || group.fail_over());
}

#[test]
fn a_hold_survives_a_cluster_failover() {
    let mut cluster = Cluster::start();
    let mut names = (0..).map(|index| format!("job {index}"));
    let name = names.find(|name| cluster.owner_of(name) == 0).unwrap();
    assert_held_through(&cluster.url(), &name, || cluster.fail_over());
}

#[test]
fn clients_leave_a_master_that_sentinel_has_replaced_though_it_still_answers() {
    let mut group = Sentinels::start();
    let locks = client(&group.url());
    let guard = locks.lock("job").lease(FAILOVER_LEASE).acquire().unwrap();
    group.switch_over();
    let before = group.master.query::<u64>(&["PEXPIRETIME", "job"]);
    wait_until("a renewal on the new master", || {
        group.master.query::<u64>(&["PEXPIRETIME", "job"]) > before
    });
    let _other = locks.lock("other").acquire().unwrap();
    assert!(group.master.query::<bool>(&["EXISTS", "other"]));
    guard.release().unwrap();
}

#[test]
fn a_master_with_neither_a_quorum_of_sentinels_nor_a_replica_neither_renews_nor_grants() {
    let mut group = Sentinels::start();
    let locks = client(&group.url());
    let guard = locks.lock("job").acquire().unwrap();
    group.replica.stop();
    assert_survives(&guard, 2);
    group.sentinel.query::<()>(&["SENTINEL", "SET", "main", "quorum", "2"]);
    assert_eq!(guard.wait_for_loss(PATIENCE), Some(Loss::Unreachable));
    assert_eq!(kind_of(locks.lock("new").acquire()), ErrorKind::NotReplicated);
    assert!(!group.master.query::<bool>(&["EXISTS", "new"]));
}

#[test]
fn without_sentinels_a_hold_lasts_while_a_replica_acknowledges() {
    let mut group = Sentinels::start();
    let guard = client(&group.url()).lock("job").acquire().unwrap();
    group.sentinel.stop();
    assert_survives(&guard, 2);
    group.replica.freeze();
    assert_eq!(guard.wait_for_loss(PATIENCE), Some(Loss::Unreachable));
}

#[test]
fn a_hold_and_its_waiter_follow_a_slot_that_moves() {
    let cluster = Cluster::start_with(&Setup::redis(), 2);
    let guard = client(&cluster.url()).lock("job").acquire().unwrap();
    let rival = client(&cluster.url()).lock("job").lease(HOUR);
    let waiter = thread::spawn(move || rival.acquire().map(drop));
    wait_for_subscribers(&cluster.masters[cluster.owner_of("job")], "job", 1);
    cluster.move_slot_of("job", || assert_survives(&guard, 1));
    assert_survives(&guard, 1);
    wait_for_subscribers(&cluster.masters[cluster.owner_of("job")], "job", 1);
    guard.release().unwrap();
    waiter.join().unwrap().unwrap();
}

#[test]
fn a_frozen_replica_fails_new_locks_and_not_old_ones() {
    let server = Server::start();
    let mut replica = server.start_replica();
    let locks = client(&server.url());
    let old = locks.lock("old").acquire().unwrap();
    assert!(replica.query::<bool>(&["EXISTS", "old"]));

    replica.freeze();
    for lock in [locks.lock("new").lease(HOUR), locks.lock("new").lease(HOUR).fenced()] {
        assert_eq!(kind_of(lock.acquire()), ErrorKind::NotReplicated);
        assert!(!server.query::<bool>(&["EXISTS", "new"]));
    }
    assert_eq!(old.check(), Ok(()));
    replica.thaw();
    drop(locks.lock("new").acquire().unwrap());
}

#[test]
fn a_master_that_insists_on_replicas_and_has_none_ends_its_holds() {
    let server = Server::start();
    let locks = client(&server.url());
    let guard = locks.lock("old").acquire().unwrap();
    server.query::<()>(&["CONFIG", "SET", "min-replicas-to-write", "1"]);
    assert_eq!(kind_of(locks.lock("new").acquire()), ErrorKind::NotReplicated);
    assert_eq!(guard.wait_for_loss(PATIENCE), Some(Loss::Unreachable));
}

#[test]
fn a_restart_ends_the_hold_but_not_the_client_or_the_rise_of_tokens() {
    let mut server = Server::start();
    let locks = client(&server.url());
    let unaware = locks.lock("quiet").lease(HOUR).acquire().unwrap();
    let old = locks.lock("job").lease(FAILOVER_LEASE).fenced().acquire().unwrap();
    server.restart();
    assert_eq!(kind_of(unaware.release()), ErrorKind::Lost);
    assert_eq!(old.wait_for_loss(PATIENCE), Some(Loss::Removed));

    let new = locks.lock("job").fenced().acquire().unwrap();
    assert!(new.token() > old.token());
    assert_eq!(kind_of(old.release()), ErrorKind::Lost);
    assert_survives(&new, 2);
}

#[test]
fn a_counter_ahead_of_the_clock_still_rises_by_one() {
    let server = Server::start();
    server.query::<()>(&["SET", "redisson_lock_token:{job}", "4000000000000000001"]);
    let guard = client(&server.url()).lock("job").fenced().acquire().unwrap();
    assert_eq!(guard.token(), Some(4_000_000_000_000_000_002));
}

#[test]
fn a_standby_lets_a_forgotten_holders_lease_pass() {
    for setup in [Setup::redis(), Setup::redis().line("rename-command INFO \"\"")] {
        let mut server = setup.start();
        // A holder that would not look at the store again before its own deadline.
        let holder = Locks::builder(server.url()).lease(HOUR).connect_blocking().unwrap();
        let guard = holder.lock("job").expire_after(ms(2500)).acquire().unwrap();
        let standby = client(&server.url()).lock("job").wait_out_failover().wait(ms(200));
        assert_eq!(kind_of(standby.acquire()), ErrorKind::Busy);

        server.restart();
        let restarted = Instant::now();
        let _successor = testkit::wait_for("the standby's turn", || standby.acquire().ok());
        assert_eq!(guard.check(), Err(Loss::Expired));
        assert!(restarted.elapsed() >= LEASE);
    }
}

#[test]
fn a_standby_does_not_wait_out_a_mere_reconnection() {
    let server = Server::start();
    let guard = client(&server.url()).lock("job").lease(HOUR).acquire().unwrap();
    let standby = client(&server.url()).lock("job").wait_out_failover();
    assert!(standby.try_acquire().unwrap().is_none());
    server.query::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
    guard.release().unwrap();
    assert!(standby.try_acquire().unwrap().is_some());
}
