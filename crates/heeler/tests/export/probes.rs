use std::sync::{Arc, Barrier};

use heeler::export::Server;
use heeler::poller::Poller;
use testkit::{ms, wait_until};

use crate::{App, HOUR, get, quiet_dog, stalled};

fn probes(app: &App) -> [u16; 2] {
    ["/healthz", "/readyz"].map(|path| app.get(path).status)
}

#[test]
fn a_stall_fails_both_probes_by_name_until_the_next_beat() {
    let app = App::start();
    assert_eq!(probes(&app), [200, 200]);
    let watch = stalled(&app.dog, "ord\ners");
    assert_eq!(probes(&app), [503, 503]);
    let body = app.get("/healthz").body;
    assert!(body.starts_with(r#"stalled: "ord\ners" has made no progress for "#), "{body}");
    assert!(body.ends_with("(limit 10ms)\n") && body.lines().count() == 1, "{body}");
    let _idle = watch.idle();
    assert_eq!(probes(&app), [200, 200]);
}

#[test]
fn a_dead_watch_fails_until_a_successor_beats() {
    let app = App::start();
    drop(app.dog.watch("orders", HOUR).unwrap());
    wait_until("the death", || {
        app.get("/healthz").body == "dead: \"orders\" ended without finishing\n"
    });
    let successor = app.dog.watch("orders", HOUR).unwrap();
    successor.beat();
    wait_until("the recovery", || probes(&app) == [200, 200]);
}

#[test]
fn readiness_waits_for_the_first_beat() {
    let app = App::start();
    let watch = app.dog.watch_builder("orders").grace(HOUR).start_grace(HOUR).thread().unwrap();
    assert_eq!(probes(&app), [200, 503]);
    assert!(app.get("/readyz").body.starts_with("starting: "));
    watch.beat();
    wait_until("readiness", || probes(&app) == [200, 200]);
}

#[test]
fn the_answer_stays_short_however_many_have_stalled() {
    let app = App::start();
    let _watches: Vec<_> =
        (0..200).map(|_| app.dog.watch_task("\x1b".repeat(1_000), ms(10)).unwrap()).collect();
    wait_until("the stalls", || app.dog.health().troubled.len() == 100);
    let body = app.get("/healthz").body;
    assert!(body.len() < 10_000 && body.ends_with("and more\n"), "{}", body.len());
}

#[test]
fn everything_answers_while_the_applications_runtime_is_blocked() {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    let dog = quiet_dog();
    let server = runtime.block_on(async { Server::builder("0").start(&dog).unwrap() });
    let barrier = Arc::new(Barrier::new(3));
    for barrier in [barrier.clone(), barrier.clone()] {
        runtime.spawn(async move { [barrier.wait(), barrier.wait()] });
    }
    barrier.wait();
    let _watch = stalled(&dog, "orders");
    let statuses = ["/healthz", "/metrics", "/status"]
        .map(|path| get(server.local_addr().port(), path, "").status);
    barrier.wait();
    assert_eq!(statuses, [503, 200, 200]);
}

#[test]
fn a_failing_poller_is_healthy_and_shows_in_the_metrics() {
    let app = App::start();
    let poller = Poller::new("mail", ms(5)).grace(ms(300)).breaker(3, HOUR);
    let _poller = poller.spawn(&app.dog, |_| Err("connection refused")).unwrap();
    app.wait_for_metric(r#"heeler_watch_failing{watch="mail"} 1"#);
    app.wait_for_metric(r#"heeler_poller_breaker_state{watch="mail",state="open"} 1"#);
    app.wait_for_metric(r#"heeler_poller_rounds_total{watch="mail",outcome="error"} 3"#);
    assert_eq!(probes(&app), [200, 200]);
}

#[cfg(feature = "lock")]
#[test]
fn a_standby_is_healthy_and_stays_so_when_redis_is_down() {
    let (leader, standby, mut redis) =
        (App::start(), App::start(), testkit::redis::Server::start());
    let lock = |app: &App| {
        let locks = heeler::lock::Locks::builder(redis.url()).watchdog(&app.dog).build().unwrap();
        locks.lock("orders").lease(ms(2_000))
    };
    let poll = |app: &App| {
        let poller = Poller::new("orders", ms(20)).grace(ms(1_000)).lock(lock(app));
        poller.spawn(&app.dog, |_| Ok::<_, String>(())).unwrap()
    };
    let _leading = poll(&leader);
    leader.wait_for_metric("heeler_locks_held 1");
    let _waiting = poll(&standby);
    standby.wait_for_metric(r#"heeler_poller_standby{watch="orders"} 1"#);
    assert_eq!([probes(&leader), probes(&standby)], [[200, 200]; 2]);

    redis.stop();
    leader.wait_for_metric("heeler_locks_lost_total 1");
    leader.wait_for_metric(r#"heeler_watch_failing{watch="orders"} 1"#);
    assert_eq!([probes(&leader), probes(&standby)], [[200, 200]; 2]);
}
