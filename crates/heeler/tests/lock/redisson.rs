//! Sharing locks with a Java process on real Redisson.

use std::thread;
use std::time::Instant;

use heeler::lock::Loss;
use heeler::lock::blocking::Locks;
use testkit::redis::{Cluster, Peer, Server, Setup};
use testkit::{PATIENCE, ms, wait_until};

use crate::support::*;

const TURNS: usize = 150;

#[test]
fn redisson_4() {
    interoperate("4.8.0");
}

#[test]
fn redisson_3() {
    interoperate("3.52.0");
}

fn interoperate(version: &str) {
    let (server, cluster) = (Server::start(), Cluster::start_with(&Setup::redis(), 3));
    let node = &cluster.masters[cluster.owner_of("job")];
    for (home, url, sharded) in [
        (&server, server.url(), "OFF"),
        (node, cluster.url(), "AUTO"),
        (node, cluster.url(), "OFF"),
    ] {
        let options = [&format!("-Dsharded={sharded}"), "-XX:TieredStopAtLevel=1"];
        let mut java = Peer::start(&mut Peer::redisson(version, &url, &options));
        let locks = client(&url);
        each_excludes_and_wakes_the_other(&mut java, &locks, home, sharded == "AUTO");
        both_count_without_loss_and_tokens_rise(&mut java, &locks, home);
    }
}

fn each_excludes_and_wakes_the_other(java: &mut Peer, locks: &Locks, home: &Server, sharded: bool) {
    let lock = locks.lock("job").lease(HOUR);
    let subscribers =
        |question| home.query::<(String, u32)>(&["PUBSUB", question, &channel("job")]).1;
    wait_for_subscribers(home, "job", 0);

    let guard = lock.acquire().unwrap();
    assert_eq!(java.ask("try job"), "false");
    java.tell("lock job");
    wait_until("Java to wait", || subscribers(if sharded { "SHARDNUMSUB" } else { "NUMSUB" }) == 1);
    thread::sleep(ms(300));
    guard.release().unwrap();
    assert_eq!(java.answer(), "done", "within the test's patience, and so long before the hour");

    assert_eq!(java.ask("lock job"), "done");
    assert_eq!(locks.list().unwrap()[0].hold_count, 2);
    assert_eq!(java.ask("unlock job"), "done");
    assert!(lock.try_acquire().unwrap().is_none());
    wait_for_subscribers(home, "job", 0);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| drop(lock.acquire().unwrap()));
        wait_for_subscribers(home, "job", 1);
        thread::sleep(ms(300));
        assert_eq!(java.ask("unlock job"), "done");
        let released = Instant::now();
        waiter.join().unwrap();
        assert!(released.elapsed() < PROMPT);
    });

    let guard = locks.lock("job").acquire().unwrap();
    assert_eq!(java.ask("force job"), "true");
    assert_eq!(guard.wait_for_loss(PATIENCE), Some(Loss::Removed));
}

fn both_count_without_loss_and_tokens_rise(java: &mut Peer, locks: &Locks, home: &Server) {
    let mut connection = home.connection();
    home.query::<()>(&["SET", "{job}count", "0"]);
    java.tell(&format!("count job {{job}}count {TURNS}"));
    wait_until("Java to begin", || home.query::<usize>(&["GET", "{job}count"]) > 0);
    let mut turns = Vec::new();
    for _ in 0..TURNS {
        let guard = locks.lock("job").lease(HOUR).fenced().acquire().unwrap();
        let value =
            redis::cmd("GET").arg("{job}count").query::<usize>(&mut connection).unwrap() + 1;
        thread::sleep(ms(1));
        redis::cmd("SET").arg("{job}count").arg(value).exec(&mut connection).unwrap();
        turns.push((value, guard.token().unwrap()));
        guard.release().unwrap();
    }
    for turn in java.answer().split(' ') {
        let (value, token) = turn.split_once(':').unwrap();
        turns.push((value.parse().unwrap(), token.parse().unwrap()));
    }
    turns.sort();
    assert!(turns.iter().map(|turn| turn.0).eq(1..=2 * TURNS), "an update was lost");
    assert!(turns.is_sorted_by(|earlier, later| earlier.1 < later.1), "a token did not rise");
}
