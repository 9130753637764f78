use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use heeler::Cause;
use heeler::EventKind::*;
use heeler::lock::Locks;
use heeler::poller::{OnStall, Poller, PollerThread, Round};
use testkit::proxy::Proxy;
use testkit::redis::Server;
use testkit::{PATIENCE, ms, wait_for, wait_until};

use crate::{Instance, Outcome, hang_for_ever};

const LEASE: u64 = 1500;

fn poller(url: &str, instance: &Instance) -> Poller {
    let locks = Locks::builder(url).lease(ms(LEASE)).watchdog(&instance.dog).build().unwrap();
    Poller::new("orders", ms(20)).grace(ms(600)).stop_timeout(ms(100)).lock(locks.lock("orders"))
}

/// An instance whose rounds are noted, and succeed until `trouble` is set.
struct Member {
    instance: Instance,
    poller: PollerThread,
    rounds: Arc<Mutex<Vec<(Instant, Round)>>>,
    trouble: Arc<AtomicBool>,
}

impl Member {
    fn start(url: &str, misbehave: fn() -> Outcome) -> Self {
        let instance = Instance::start();
        let (rounds, trouble) =
            (Arc::new(Mutex::new(Vec::new())), Arc::new(AtomicBool::new(false)));
        let (noted, in_trouble) = (rounds.clone(), trouble.clone());
        let round = move |round: &Round| {
            noted.lock().unwrap().push((Instant::now(), round.clone()));
            if in_trouble.load(SeqCst) { misbehave() } else { Ok(()) }
        };
        let poller = poller(url, &instance).spawn(&instance.dog, round).unwrap();
        Self { instance, poller, rounds, trouble }
    }

    fn pair(server: &Server, misbehave: fn() -> Outcome) -> (Self, Self) {
        let leader = Self::start(&server.url(), misbehave);
        leader.first_round();
        let standby = Self::start(&server.url(), misbehave);
        standby.instance.wait(Standby);
        (leader, standby)
    }

    fn first_round(&self) -> (Instant, Round) {
        wait_for("a round", || self.rounds.lock().unwrap().first().cloned())
    }

    fn last_round(&self) -> (Instant, Round) {
        self.rounds.lock().unwrap().last().cloned().unwrap()
    }
}

#[test]
fn a_standby_is_healthy_and_takes_over_from_a_hung_leader_with_a_higher_token() {
    let server = Server::start();
    let (leader, standby) = Member::pair(&server, hang_for_ever);
    std::thread::sleep(ms(LEASE + 200));
    assert!(standby.rounds.lock().unwrap().is_empty() && standby.instance.stats().standby);
    assert!(standby.instance.dog.health().is_ready() && standby.instance.count(Stall) == 0);

    leader.trouble.store(true, SeqCst);
    let (_, new) = standby.first_round();
    let (_, old) = leader.last_round();
    assert!(old.should_stop() && !new.should_stop() && new.token() > old.token());
    assert!(leader.instance.wait(Stall).to_string().contains("hang_for_ever"));
    [leader, standby].into_iter().for_each(|member| member.poller.stop().unwrap());
    assert!(!server.query::<bool>(&["EXISTS", "orders"]));
}

#[test]
fn a_leader_that_only_fails_gives_way_and_then_stands_by() {
    let server = Server::start();
    let (leader, standby) = Member::pair(&server, || Err("disk full".into()));
    leader.trouble.store(true, SeqCst);
    let (taken_over, _) = standby.first_round();
    leader.instance.wait(Standby);
    leader.instance.wait(Recovered);
    assert!(leader.last_round().0 < taken_over);
    assert_eq!(leader.instance.wait(Stall).diagnosis().unwrap().cause(), Cause::Failing);
}

#[test]
fn a_lone_leader_that_keeps_failing_keeps_trying_and_never_claims_to_have_recovered() {
    let server = Server::start();
    let leader = Member::start(&server.url(), || Err("disk full".into()));
    leader.trouble.store(true, SeqCst);
    wait_until("a second stall", || leader.instance.count(Stall) >= 2);
    assert_eq!(leader.instance.count(Recovered), 0);
    leader.trouble.store(false, SeqCst);
    leader.instance.wait(Recovered);
}

#[test]
fn a_stop_hands_over_and_a_standby_stops_without_working() {
    let server = Server::start();
    let (leader, standby) = Member::pair(&server, hang_for_ever);
    let idle = Member::start(&server.url(), hang_for_ever);
    idle.instance.wait(Standby);
    idle.poller.stop().unwrap();
    assert!(idle.rounds.lock().unwrap().is_empty());
    leader.poller.stop().unwrap();
    standby.first_round();
}

#[test]
fn a_standby_that_saw_the_server_restart_waits_one_lease() {
    let mut server = Server::start();
    server.query::<()>(&["HSET", "orders", "another-host", "1"]);
    let standby = Member::start(&server.url(), hang_for_ever);
    standby.instance.wait(Standby);
    let restarted = Instant::now();
    server.restart();
    assert!(standby.first_round().0 - restarted >= ms(LEASE));
}

#[test]
fn a_store_that_cannot_be_reached_is_a_failing_stall_that_passes_probes() {
    let mut server = Server::start();
    server.stop();
    let member = Member::start(&server.url(), hang_for_ever);
    assert!(member.instance.wait(Stall).to_string().contains("cannot take lock"));
    assert_eq!(member.instance.count(Warning), 1);
    assert!(member.instance.dog.health().is_live());
    server.restart();
    member.first_round();
    member.instance.wait(Recovered);
}

#[test]
fn an_async_round_is_cancelled_when_the_lock_is_lost() {
    let (server, instance) = (Server::start(), Instance::start());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _context = runtime.enter();
    let alive = Arc::new(());
    let weak = Arc::downgrade(&alive);
    let round = move |round: Round| {
        let alive = weak.upgrade();
        async move {
            while alive.is_some() {
                round.beat();
                tokio::time::sleep(ms(10)).await;
            }
            Outcome::Ok(())
        }
    };
    poller(&server.url(), &instance).spawn_task(&instance.dog, round).unwrap();
    wait_until("a round", || Arc::strong_count(&alive) == 2);
    let steal = "redis.call('DEL', 'orders'); redis.call('HSET', 'orders', 'thief', 1)";
    server.query::<()>(&["EVAL", steal, "0"]);
    instance.wait(LockLost);
    instance.wait(Standby);
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
fn a_leader_that_always_loses_its_lock_before_a_round_ends_is_failing() {
    let (server, instance) = (Server::start(), Instance::start());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _context = runtime.enter();
    let lock = Locks::builder(server.url()).build().unwrap().lock("orders").expire_after(ms(200));
    let poller = Poller::new("orders", ms(20)).grace(ms(1500)).lock(lock);
    poller.spawn_task(&instance.dog, |_| std::future::pending::<Outcome>()).unwrap();
    assert_eq!(instance.wait(Stall).diagnosis().unwrap().cause(), Cause::Failing);
}

#[test]
fn a_standby_stays_healthy_though_its_lock_has_a_wait_limit() {
    let (server, instance) = (Server::start(), Instance::start());
    server.query::<()>(&["HSET", "orders", "another-host", "1"]);
    let lock = Locks::builder(server.url()).build().unwrap().lock("orders").wait(ms(0));
    let poller = Poller::new("orders", ms(20)).grace(ms(600)).lock(lock);
    let poller = poller.spawn(&instance.dog, |_| Outcome::Ok(())).unwrap();
    instance.wait(Standby);
    std::thread::sleep(ms(1000));
    assert_eq!([Standby, Stall].map(|kind| instance.count(kind)), [1, 0]);
    poller.stop().unwrap();
}

#[test]
fn a_stop_does_not_wait_for_the_lease_of_a_thread_left_behind() {
    let (server, instance) = (Server::start(), Instance::start());
    let lock = Locks::builder(server.url()).build().unwrap().lock("orders").lease(2 * PATIENCE);
    let poller = Poller::new("orders", ms(20)).grace(ms(600)).lock(lock).on_stall(OnStall::Restart);
    let poller = poller.spawn_with(&instance.dog, || |_: &Round| hang_for_ever()).unwrap();
    instance.wait(Restarting);
    poller.stop().unwrap();
    assert!(server.query::<i64>(&["PTTL", "orders"]) > PATIENCE.as_millis() as i64);
}

#[test]
fn a_slow_grant_of_the_lock_takes_nothing_from_the_first_rounds_grace() {
    let (server, instance) = (Server::start(), Instance::start());
    let proxy = Proxy::start(server.port());
    proxy.hold_replies();
    let lock = Locks::builder(proxy.url()).timeout(PATIENCE).build().unwrap().lock("orders");
    let poller = Poller::new("orders", ms(20)).grace(ms(3000)).lock(lock);
    let slow_round = |_: &Round| {
        std::thread::sleep(ms(2000));
        Outcome::Ok(())
    };
    let poller = poller.on_stall(OnStall::Restart).spawn_with(&instance.dog, move || slow_round);
    std::thread::sleep(ms(1500));
    proxy.resume();
    wait_until("a success", || instance.stats().successes > 0);
    assert_eq!(instance.count(Restarting), 0);
    poller.unwrap().stop().unwrap();
}
