use std::future::pending;
use std::sync::Arc;

use heeler::Cause;
use heeler::EventKind::*;
use heeler::poller::{OnStall, Poller};
use testkit::{ms, wait_until};
use tokio::runtime::Runtime;

use crate::{Instance, Outcome, hang_for_ever};

fn poller() -> Poller {
    Poller::new("orders", ms(20)).grace(ms(400))
}

#[test]
fn a_panic_is_retried_and_a_round_that_awaits_for_ever_is_cancelled() {
    let (instance, runtime) = (Instance::start(), Runtime::new().unwrap());
    let _context = runtime.enter();
    let alive = Arc::new(());
    let (weak, mut rounds) = (Arc::downgrade(&alive), 0);
    let poller = poller().on_stall(OnStall::Restart).spawn_task(&instance.dog, move |round| {
        rounds += 1;
        let alive = weak.upgrade();
        async move {
            match rounds {
                1 => std::panic::resume_unwind(Box::new("on purpose")),
                3 => {
                    let _alive = alive;
                    round.beat();
                    pending().await
                }
                _ => Outcome::Ok(()),
            }
        }
    });
    let stall = instance.wait(Stall);
    assert_eq!(stall.diagnosis().unwrap().cause(), Cause::Awaiting);
    assert_eq!(stall.last_beat().unwrap().file(), file!());
    instance.wait(Recovered);
    assert_eq!((instance.stats().panics, instance.stats().restarts), (1, 1));
    runtime.block_on(poller.unwrap().stop()).unwrap();
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
fn a_round_that_blocks_its_worker_is_shown_with_that_workers_stack() {
    let (instance, runtime) = (Instance::start(), Runtime::new().unwrap());
    let _context = runtime.enter();
    poller().spawn_task(&instance.dog, |_| async { hang_for_ever() }).unwrap();
    let stall = instance.wait(Stall);
    runtime.shutdown_background();
    assert!(stall.to_string().contains("hang_for_ever"), "{stall}");
}

#[test]
fn a_poller_whose_runtime_has_gone_says_so() {
    let (instance, runtime) = (Instance::start(), Runtime::new().unwrap());
    let round = |_| async { Outcome::Ok(()) };
    assert!(poller().spawn_task(&instance.dog, round).is_err());
    runtime.block_on(async { poller().spawn_task(&instance.dog, round).map(drop).unwrap() });
    wait_until("a round", || instance.stats().successes > 0);
    drop(runtime);
    assert_eq!(instance.wait(GaveUp).detail(), Some("has no thread or runtime to run on"));
}
