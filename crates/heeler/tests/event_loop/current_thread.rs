use std::thread;

use heeler::EventKind;
use testkit::{ms, wait_until};
use tokio::runtime::Handle;
use tokio::time::sleep;

use crate::support::*;

in_both_forms!(
    a_runtime_that_nobody_drives_raises_nothing,
    a_blocked_task_is_named_with_its_stack,
    a_block_on_future_that_blocks_at_once_is_reported,
    a_runtime_is_followed_to_another_thread,
    a_shutdown_ends_the_watch_quietly,
);

fn a_runtime_that_nobody_drives_raises_nothing(form: Form) {
    let kennel = Kennel::new();
    let (runtime, _watch) = kennel.runtime(form, current_thread());
    thread::sleep(MISS * 3 / 2);
    runtime.block_on(async { sleep(MISS * 3 / 2).await });
    thread::sleep(MISS * 3 / 2);
    runtime.block_on(async { sleep(ms(1)).await });
    spin(MISS * 3 / 2);
    kennel.assert_quiet();
}

/// Runs `drive` on the calling thread, and checks the report of its stall from another.
fn assert_reported(kennel: &Kennel, drive: impl FnOnce(&Trap)) {
    let trap = Trap::default();
    let event = thread::scope(|scope| {
        let report = scope.spawn(|| {
            let event = kennel.wait_for(EventKind::Stall, "worker_0");
            trap.open();
            event
        });
        drive(&trap);
        report.join().unwrap()
    });
    trap.assert_is_in(&event);
    kennel.wait_for(EventKind::Recovered, "worker_0");
}

fn a_blocked_task_is_named_with_its_stack(form: Form) {
    let kennel = Kennel::new();
    let (runtime, _watch) = kennel.runtime(form, current_thread());
    assert_reported(&kennel, |trap| runtime.block_on(runtime.spawn(trap.task())).unwrap());
}

fn a_block_on_future_that_blocks_at_once_is_reported(form: Form) {
    let kennel = Kennel::new();
    let (runtime, _watch) = kennel.runtime(form, current_thread());
    thread::sleep(MISS);
    assert_reported(&kennel, |trap| runtime.block_on(trap.task()));
}

fn a_runtime_is_followed_to_another_thread(form: Form) {
    let kennel = Kennel::new();
    let (runtime, _watch) = kennel.runtime(form, current_thread());
    assert_reported(&kennel, |trap| {
        let drive = || runtime.block_on(runtime.spawn(trap.task())).unwrap();
        thread::scope(|scope| drop(scope.spawn(drive)));
    });
}

fn a_shutdown_ends_the_watch_quietly(form: Form) {
    let kennel = Kennel::new();
    let (runtime, _watch) = kennel.runtime(form, current_thread());
    drop(runtime);
    wait_until("the watch to end", || kennel.watches().is_empty());
    kennel.assert_quiet();
}

#[test]
fn a_guard_that_outlives_its_block_on_raises_nothing() {
    let kennel = Kennel::new();
    let runtime = current_thread().build().unwrap();
    let _watch = runtime.block_on(async { kennel.dog.watch_tokio(&Handle::current()).unwrap() });
    thread::sleep(MISS * 3);
    kennel.assert_quiet();
}

#[test]
fn each_call_of_a_watched_block_on_is_progress() {
    let kennel = Kennel::new();
    let runtime = kennel.dog.build_tokio(&mut current_thread()).unwrap();
    (0..30).for_each(|_| runtime.block_on(async { thread::sleep(MISS / 10) }));
    kennel.assert_quiet();
}
