//! Servers that are full, forgetful or restrictive.

use std::thread;
use std::time::Instant;

use futures_util::future::join_all;
use heeler::EventKind;
use heeler::lock::{ErrorKind, Loss};
use testkit::redis::{Cluster, Server, Setup};
use testkit::{PATIENCE, ms};

use crate::support::*;

#[test]
fn flushed_scripts_are_sent_again() {
    let server = Server::start();
    let lock = client(&server.url()).lock("job");
    for _ in 0..2 {
        server.query::<()>(&["SCRIPT", "FLUSH"]);
        let guard = lock.acquire().unwrap();
        server.query::<()>(&["SCRIPT", "FLUSH"]);
        assert_survives(&guard, 1);
        server.query::<()>(&["SCRIPT", "FLUSH"]);
        guard.release().unwrap();
    }
}

#[test]
fn an_evicted_key_is_a_loss() {
    let server = Setup::redis().line("maxmemory-policy volatile-ttl").start();
    let guard = client(&server.url()).lock("job").acquire().unwrap();
    server.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_eq!(guard.wait_for_loss(PATIENCE), Some(Loss::Removed));
    assert_eq!(info(&server, "evicted_keys:"), 1);
}

#[test]
fn a_full_server_refuses_new_locks_but_renews_and_releases() {
    let server = Server::start();
    let locks = client(&server.url());
    let (outer, inner) =
        (locks.lock("job").acquire().unwrap(), locks.lock("job").acquire().unwrap());
    server.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    let error = locks.lock("other").acquire().unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("OOM"), "{error}");
    assert_survives(&outer, 1);
    inner.release().unwrap();
    outer.release().unwrap();
    assert_eq!(server.query::<u32>(&["DBSIZE"]), 0);
}

#[test]
fn a_server_that_refuses_wait_or_info_still_locks_and_we_say_so_once() {
    for command in ["WAIT", "INFO"] {
        let (server, witness) = (Server::start(), Witness::start());
        let _replica = server.start_replica();
        let refused = format!("-{command}");
        server
            .query::<()>(&["ACL", "SETUSER", "default", &refused, "-CONFIG", "-SCRIPT", "-CLIENT"]);
        let lock = witness.client(&server.url()).lock("job").fenced();
        for _ in 0..3 {
            lock.acquire().unwrap().release().unwrap();
        }
        let warnings = witness.saw(EventKind::Warning);
        assert!(warnings.len() == 1 && warnings[0].contains(command), "{warnings:?}");
    }
}

#[test]
fn scripts_spell_out_their_commands() {
    let scripts = concat!(env!("CARGO_MANIFEST_DIR"), "/src/lock/store/scripts");
    let mut calls = 0;
    for file in std::fs::read_dir(scripts).unwrap() {
        let script = std::fs::read_to_string(file.unwrap().path()).unwrap();
        for use_of_redis in script.split("redis.").skip(1) {
            let starts = ["call('", "pcall('", "error_reply("];
            assert!(starts.iter().any(|start| use_of_redis.starts_with(start)), "{use_of_redis}");
            calls += 1;
        }
    }
    assert!(calls > 0);
}

#[test]
fn a_user_without_channels_still_gets_handovers() {
    let (server, witness) = (Server::start(), Witness::start());
    server.query::<()>(&["ACL", "SETUSER", "default", "resetchannels"]);
    let guard = client(&server.url()).lock("job").lease(HOUR).acquire().unwrap();
    let rival = witness.client(&server.url()).lock("job");
    let waiter = thread::spawn(move || rival.acquire().map(drop));
    testkit::wait_until("a warning", || !witness.saw(EventKind::Warning).is_empty());
    guard.release().unwrap();
    let released = Instant::now();
    waiter.join().unwrap().unwrap();
    assert!(released.elapsed() < PROMPT);
    assert_eq!(witness.saw(EventKind::Warning).len(), 1);
}

#[test]
fn a_user_who_may_not_set_an_expiry_leaves_no_everlasting_key() {
    let server = Server::start();
    server.query::<()>(&["ACL", "SETUSER", "default", "-PEXPIRE"]);
    assert_eq!(kind_of(client(&server.url()).lock("job").acquire()), ErrorKind::Denied);
    assert_eq!(server.query::<u32>(&["DBSIZE"]), 0);
}

#[tokio::test]
async fn a_forbidden_key_fails_alone() {
    let server = Server::start();
    server.query::<()>(&["ACL", "SETUSER", "default", "resetkeys", "~job*"]);
    let locks = async_client(&server.url()).await;
    let batch = ["job 1", "secret", "job 2"].map(|name| locks.lock(name));
    let outcomes = join_all(batch.iter().map(|lock| lock.acquire())).await;
    let kinds: Vec<_> = outcomes.iter().map(|it| it.as_ref().err().map(|it| it.kind())).collect();
    assert_eq!(kinds, [None, Some(ErrorKind::Denied), None]);
}

#[tokio::test]
async fn a_cluster_behind_one_address_holds_many_names_and_one_bad_key_fails_alone() {
    let cluster = Cluster::start_with(&Setup::redis(), 1);
    let server = &cluster.masters[0];
    let locks = async_client(&server.url()).await;
    server.query::<()>(&["SET", "taken by a string", "1"]);
    let names = (0..200).map(|index| format!("job {index}")).chain(["taken by a string".into()]);
    let batch: Vec<_> = names.map(|name| locks.lock(name).lease(ms(2400))).collect();
    let mut outcomes = join_all(batch.iter().map(|lock| lock.acquire())).await;
    assert_eq!(kind_of(outcomes.pop().unwrap()), ErrorKind::WrongType);
    assert!(info(server, "errorstat_CROSSSLOT:count=") > 0);

    let mut guards: Vec<_> = outcomes.into_iter().map(Result::unwrap).collect();
    let overwritten = guards.swap_remove(100);
    server.query::<()>(&["SET", overwritten.name(), "1"]);
    assert_eq!(overwritten.lost().await, Loss::Removed);
    assert_survives(&guards[0], 1);
    for outcome in join_all(guards.into_iter().map(|guard| guard.release())).await {
        outcome.unwrap();
    }
    assert_eq!(kind_of(overwritten.release().await), ErrorKind::Lost);
    assert_eq!(server.query::<u32>(&["DBSIZE"]), 2);
}
