use std::sync::{Arc, Barrier};
use std::thread;

use heeler::stats::WatchState;
use heeler::{Cause, Config, EventKind};
use testkit::child::in_child;
use testkit::{ms, wait_until};
use tokio::runtime::{Builder, Handle, worker_index};
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::support::*;

in_both_forms!(
    a_worker_that_blocks_after_a_timer_is_named_with_its_stack,
    a_worker_that_blocks_with_a_task_in_its_lifo_slot_is_reported,
    each_of_several_blocked_workers_gets_its_own_stack,
    a_blocked_worker_is_found_beside_a_saturated_one,
    a_blocked_worker_fails_liveness,
    idle_workers_and_blocking_threads_raise_nothing,
    the_successor_of_a_thread_in_block_in_place_is_the_one_reported,
    a_shutdown_ends_the_watches_quietly,
    dropping_the_guard_ends_the_watches_quietly,
);

fn a_worker_that_blocks_after_a_timer_is_named_with_its_stack(form: Form) {
    let (kennel, trap) = (Kennel::new(), Trap::default());
    let (runtime, _watch) = kennel.runtime(form, multi_thread(4));
    assert_eq!(kennel.watches(), ["worker_0", "worker_1", "worker_2", "worker_3"]);
    runtime.spawn(async { sleep(ms(150)).await });
    let blocker = trap.task();
    runtime.spawn(async {
        sleep(ms(50)).await;
        blocker.await;
    });

    let worker = trap.worker();
    for kind in [EventKind::Miss, EventKind::Stall] {
        let event = kennel.wait_for(kind, &worker);
        assert_eq!(event.group(), Some("workers"));
        trap.assert_is_in(&event);
    }
    trap.open();
    kennel.wait_for(EventKind::Recovered, &worker);
    assert_eq!(kennel.events().len(), 3);
}

fn a_worker_that_blocks_with_a_task_in_its_lifo_slot_is_reported(form: Form) {
    let (kennel, trap) = (Kennel::new(), Trap::default());
    let (runtime, _watch) = kennel.runtime(form, multi_thread(4));
    let blocker = trap.task();
    runtime.spawn(async {
        tokio::spawn(async {});
        blocker.await;
    });
    let worker = trap.worker();
    runtime.block_on(runtime.spawn(async {})).unwrap();
    trap.assert_is_in(&kennel.wait_for(EventKind::Miss, &worker));
    trap.open();
}

fn each_of_several_blocked_workers_gets_its_own_stack(form: Form) {
    let (kennel, traps) = (Kennel::new(), [(); 3].map(|()| Trap::default()));
    let (runtime, _watch) = kennel.runtime(form, multi_thread(3));
    runtime.block_on(runtime.spawn_blocking(|| ())).unwrap();
    for trap in &traps {
        runtime.spawn(trap.task());
        trap.thread();
    }
    for trap in &traps {
        trap.assert_is_in(&kennel.wait_for(EventKind::Stall, &trap.worker()));
    }
    traps.iter().for_each(Trap::open);
}

fn a_blocked_worker_is_found_beside_a_saturated_one(form: Form) {
    let (kennel, trap) = (Kennel::new(), Trap::default());
    let (runtime, _watch) = kennel.runtime(form, multi_thread(2));
    runtime.spawn(trap.task());
    let worker = trap.worker();
    let load = saturate(runtime.handle(), MISS * 3, thread::sleep);
    trap.assert_is_in(&kennel.wait_for(EventKind::Stall, &worker));
    trap.open();
    runtime.block_on(load);
}

fn idle_workers_and_blocking_threads_raise_nothing(form: Form) {
    let kennel = Kennel::new();
    let (runtime, _watch) = kennel.runtime(form, multi_thread(2));
    runtime.spawn_blocking(|| thread::sleep(MISS * 3));
    let in_place = runtime.spawn(async { block_in_place(|| thread::sleep(MISS * 3)) });
    runtime.block_on(in_place).unwrap();
    kennel.assert_quiet();
}

fn the_successor_of_a_thread_in_block_in_place_is_the_one_reported(form: Form) {
    let (kennel, innocent, trap) = (Kennel::new(), Trap::default(), Trap::default());
    let (runtime, _watch) = kennel.runtime(form, multi_thread(1));
    let (waiter, blocker) = (innocent.clone(), trap.task());
    runtime.spawn(async move {
        // The successor blocks before it has ever parked, so nothing announces it.
        tokio::spawn(blocker);
        block_in_place(|| waiter.block_in_trap());
    });
    assert_ne!(trap.thread(), innocent.thread());
    trap.assert_is_in(&kennel.wait_for(EventKind::Stall, "worker_0"));
    trap.open();
    innocent.open();
}

fn a_shutdown_ends_the_watches_quietly(form: Form) {
    let kennel = Kennel::new();
    let (runtime, _watch) = kennel.runtime(form, multi_thread(2));
    let handle = runtime.handle().clone();
    drop(runtime);
    let _too_late = kennel.dog.watch_tokio(&handle).unwrap();
    wait_until("the watches to end", || kennel.watches().is_empty());
    kennel.assert_quiet();
}

fn dropping_the_guard_ends_the_watches_quietly(form: Form) {
    let kennel = Kennel::new();
    let (runtime, watch) = kennel.runtime(form, multi_thread(2));
    drop(watch);
    assert!(kennel.watches().is_empty());
    wait_until("its histograms to go", || kennel.dog.snapshot().loops.is_empty());
    wait_until("its tasks to end", || runtime.metrics().num_alive_tasks() == 0);
    kennel.assert_quiet();
}

#[test]
fn a_worker_that_was_blocked_before_it_was_watched_is_found() {
    let (kennel, trap) = (Kennel::new(), Trap::default());
    let runtime = multi_thread(3).build().unwrap();
    runtime.spawn(trap.task());
    let worker = trap.worker();
    let _watch = kennel.dog.watch_tokio(runtime.handle()).unwrap();
    trap.assert_is_in(&kennel.wait_for(EventKind::Stall, &worker));
    trap.open();
}

#[test]
fn workers_that_have_swapped_threads_keep_their_own_stacks() {
    // Statistics would refresh the sightings.
    let (kennel, trap) = (Kennel::with(Config::default().workers(policy())), Trap::default());
    let mut builder = multi_thread(2);
    builder.thread_keep_alive(ms(300));
    let (runtime, _watch) = kennel.runtime(Form::Handle, builder);
    // Each takes the thread that the last one left, and the third thread then ends.
    for mover in [0, 1, 0] {
        let both = Arc::new(Barrier::new(2));
        let tasks = [both.clone(), both].map(|both| {
            runtime.spawn(async move {
                both.wait();
                if worker_index() == Some(mover) {
                    block_in_place(|| thread::sleep(ms(30)));
                }
            })
        });
        tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
        thread::sleep(ms(30));
    }
    runtime.spawn(trap.task());
    trap.assert_is_in(&kennel.wait_for(EventKind::Stall, &trap.worker()));
    trap.open();
}

#[test]
fn a_task_can_watch_its_own_runtime() {
    let (kennel, trap) = (Kennel::new(), Trap::default());
    let runtime = multi_thread(2).build().unwrap();
    let (dog, blocker) = (kennel.dog.clone(), trap.task());
    runtime.spawn(async move {
        let _watch = dog.watch_tokio(&Handle::current()).unwrap();
        blocker.await;
    });
    trap.assert_is_in(&kennel.wait_for(EventKind::Miss, &trap.worker()));
    trap.open();
}

#[test]
fn a_backlog_of_polls_that_each_wait_is_not_called_blocked() {
    let kennel = Kennel::new();
    let (runtime, _watch) = kennel.runtime(Form::Handle, multi_thread(1));
    // On a busy machine a turn may end before it has been looked at.
    wait_until("a report that allows for a backlog", || {
        runtime.block_on(saturate(runtime.handle(), MISS * 4, thread::sleep));
        kennel.events().iter().any(|event| event.to_string().contains("one long poll, or many"))
    });
    for event in kennel.events() {
        assert_ne!(event.diagnosis().map(|it| it.cause()), Some(Cause::Blocked), "{event}");
    }
}

#[test]
fn a_running_worker_fails_liveness_only_once_no_backlog_could_explain_it() {
    const LIMIT: std::time::Duration = ms(40);
    let kennel = Kennel::with(Config::default().workers(policy().miss(LIMIT).stall(LIMIT)));
    let (runtime, _watch) = kennel.runtime(Form::Handle, multi_thread(1));
    let spinning = Arc::new(());
    let weak = Arc::downgrade(&spinning);
    runtime.spawn(async move { while weak.strong_count() > 0 {} });
    // A thread that a loaded machine keeps off its core fails the probe too, for that moment.
    wait_until("a stall that passes the probe", || {
        kennel.dog.snapshot().watches[0].state == WatchState::Stalled
            && kennel.dog.health().is_live()
    });
    wait_until("61 limits", || kennel.dog.snapshot().watches[0].silent > LIMIT * 61);
    wait_until("the probe to fail", || !kennel.dog.health().is_live());
    drop(spinning);
}

fn a_blocked_worker_fails_liveness(form: Form) {
    let (kennel, trap) = (Kennel::new(), Trap::default());
    let (runtime, _watch) = kennel.runtime(form, multi_thread(1));
    runtime.spawn(trap.task());
    wait_until("the probe to fail", || !kennel.dog.health().is_live());
    trap.open();
}

#[test]
fn two_runtimes_with_alike_threads_keep_their_own_names_and_stacks() {
    assert_survives(in_child(|| {
        let kennel = Kennel::new();
        let watched = [(); 2].map(|()| {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(1);
            (kennel.runtime(Form::Handle, builder), Trap::default())
        });
        watched.iter().for_each(|((runtime, _), trap)| drop(runtime.spawn(trap.task())));
        for ((_, trap), name) in watched.iter().zip(["worker_0", "runtime2_worker_0"]) {
            trap.assert_is_in(&kennel.wait_for(EventKind::Miss, name));
        }
        watched.iter().for_each(|(_, trap)| trap.open());
    }));
}

#[test]
fn a_runtime_can_have_its_own_name_and_group() {
    let kennel = Kennel::with(Config::default().group("disk", policy()));
    let options = || kennel.dog.tokio_options();
    let runtime = options().name("io").group("disk").build(&mut multi_thread(1)).unwrap();
    let watches = kennel.dog.snapshot().watches;
    assert_eq!((&*watches[0].name, &*watches[0].group), ("io_worker_0", "disk"));

    let taken = options().name("io").watch(runtime.handle()).unwrap_err();
    assert_eq!(taken.to_string(), "cannot watch the Tokio runtime: the name \"io\" is taken");
    for group in ["dsik", "default"] {
        options().group(group).build(&mut multi_thread(1)).unwrap_err();
    }
    assert_eq!(kennel.watches(), ["io_worker_0"]);
}
