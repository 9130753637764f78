use std::future::pending;
use std::thread;
use std::time::Duration;

use heeler::event_loop::FutureLimits;
use heeler::{Cause, EventKind};
use testkit::ms;
use tokio::time::{sleep, timeout};

use crate::support::*;

const LIMITS: FutureLimits = FutureLimits { poll: MISS, wait: Some(ms(1500)) };

#[test]
fn a_main_future_that_blocks_is_reported_under_the_main_policy() {
    let (kennel, trap) = (Kennel::new(), Trap::default());
    let runtime = kennel.dog.build_tokio(&mut multi_thread(1)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| runtime.block_on(trap.task()));
        let event = kennel.wait_for(EventKind::Miss, "main_thread");
        trap.open();
        assert_eq!(event.group(), Some("main_thread"));
        trap.assert_is_in(&event);
    });
}

#[tokio::test]
async fn a_main_future_may_wait_for_ever() {
    let kennel = Kennel::new();
    let main = async {
        sleep(MISS * 3).await;
        kennel.watches()
    };
    assert_eq!(kennel.dog.watch_main(main).await, ["main_thread"]);
    assert!(kennel.watches().is_empty());
    kennel.assert_quiet();
}

#[test]
fn a_long_poll_is_reported_with_its_stack() {
    let (kennel, trap) = (Kennel::new(), Trap::default());
    let runtime = multi_thread(2).build().unwrap();
    runtime.spawn(kennel.dog.watch_future("upload", LIMITS, trap.task()).unwrap());
    let event = kennel.wait_for(EventKind::Stall, "upload");
    trap.open();
    assert_eq!(event.limit(), Some(LIMITS.poll));
    trap.assert_is_in(&event);
}

#[test]
fn a_long_wait_is_reported_with_its_place_and_no_stack() {
    let kennel = Kennel::new();
    let runtime = multi_thread(1).build().unwrap();
    let (line, watched) = (line!(), kennel.dog.watch_future("upload", LIMITS, pending::<()>()));
    runtime.spawn(watched.unwrap());
    let event = kennel.wait_for(EventKind::Stall, "upload");
    assert_eq!((event.limit(), event.thread()), (LIMITS.wait, None));
    assert_eq!(event.last_beat().map(|place| (place.file(), place.line())), Some((file!(), line)));
    let diagnosis = event.diagnosis().unwrap();
    assert!(diagnosis.cause() == Cause::Awaiting && diagnosis.frames().is_empty(), "{event}");
}

#[test]
fn a_future_that_is_never_polled_is_reported() {
    let kennel = Kennel::new();
    let _forgotten = kennel.dog.watch_future("upload", LIMITS, async {}).unwrap();
    assert_eq!(kennel.wait_for(EventKind::Stall, "upload").limit(), LIMITS.wait);
}

#[tokio::test]
async fn a_future_that_keeps_waking_and_is_then_cancelled_raises_nothing() {
    let kennel = Kennel::new();
    let ticker = kennel.dog.watch_future("ticker", LIMITS, async {
        loop {
            sleep(MISS * 3 / 2).await;
        }
    });
    timeout(MISS * 4, ticker.unwrap()).await.unwrap_err();
    assert!(kennel.watches().is_empty());
    kennel.assert_quiet();
}

#[tokio::test]
async fn a_panic_is_a_death() {
    let kennel = Kennel::new();
    let watched = kennel.dog.watch_future("upload", LIMITS, async { panic!("on purpose") });
    tokio::spawn(watched.unwrap()).await.unwrap_err();
    assert_eq!(kennel.wait_for(EventKind::Died, "upload").detail(), Some("ended in a panic"));
}

#[test]
fn limits_that_would_switch_it_off_are_refused() {
    let dog = Kennel::new().dog;
    let refusal = |limits| dog.watch_future("upload", limits, async {}).unwrap_err().to_string();
    assert!(refusal(FutureLimits { poll: Duration::ZERO, ..LIMITS }).contains("on a poll"));
    assert!(refusal(FutureLimits { wait: Some(Duration::ZERO), ..LIMITS }).contains("on a wait"));
    assert!(refusal(FutureLimits { wait: Some(Duration::MAX), ..LIMITS }).contains("on a wait"));
}
