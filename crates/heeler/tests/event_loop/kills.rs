use std::thread;

use heeler::{Action, Config, Event, EventKind};
use rustix::process::Signal;
use testkit::child::in_child;
use testkit::{PATIENCE, wait_until};
use tokio::runtime::Builder;
use tokio::task::block_in_place;

use crate::support::*;

in_both_forms!(
    a_blocked_worker_is_killed,
    a_blocked_current_thread_runtime_is_killed,
    a_blocked_successor_is_killed,
    two_blocked_workers_are_a_multikill,
    an_abort_action_ends_a_blocked_worker,
    a_saturated_worker_is_never_killed,
    a_saturated_current_thread_runtime_is_never_killed,
    a_saturated_successor_is_not_killed_for_the_sleep_of_its_predecessor,
    a_saturated_worker_survives_a_freeze,
    a_worker_that_waits_for_a_full_blocking_pool_is_not_killed,
    a_runtime_that_nobody_drives_is_never_killed,
);

fn assert_blocking_kills(form: Form, builder: fn() -> Builder) {
    let child = in_child(|| {
        let (runtime, _watch) = Kennel::deadly().runtime(form, builder());
        runtime.block_on(runtime.spawn(Trap::default().task())).unwrap();
    });
    let report = last_words(child, EventKind::Kill);
    assert!(report.contains("\"worker_") && report.contains("block_in_trap"), "{report}");
}

fn a_blocked_worker_is_killed(form: Form) {
    assert_blocking_kills(form, || multi_thread(2));
}

fn a_blocked_current_thread_runtime_is_killed(form: Form) {
    assert_blocking_kills(form, current_thread);
}

fn a_blocked_successor_is_killed(form: Form) {
    let child = in_child(|| {
        let (runtime, _watch) = Kennel::deadly().runtime(form, multi_thread(2));
        let task = runtime.spawn(async {
            tokio::spawn(Trap::default().task());
            block_in_place(|| (0..3000).for_each(|_| thread::sleep(MISS / 50)));
        });
        runtime.block_on(task).unwrap();
    });
    let report = last_words(child, EventKind::Kill);
    assert!(report.contains("block_in_trap"), "{report}");
}

fn two_blocked_workers_are_a_multikill(form: Form) {
    let child = in_child(|| {
        let kennel = Kennel::with(Config::default().workers(policy().multikill(MISS * 2)));
        let (runtime, _watch) = kennel.runtime(form, multi_thread(3));
        runtime.spawn(Trap::default().task());
        thread::sleep(MISS * 3);
        eprintln!("one was not enough");
        runtime.block_on(runtime.spawn(Trap::default().task())).unwrap();
    });
    child.wait_for_text("one was not enough");
    let report = last_words(child, EventKind::Multikill);
    assert_eq!(report.matches("heeler: multikill:").count(), 2, "{report}");
}

fn an_abort_action_ends_a_blocked_worker(form: Form) {
    let child = in_child(|| {
        let policy = policy().action(EventKind::Stall, Action::abort());
        let kennel = Kennel::with(Config::default().workers(policy));
        let (runtime, _watch) = kennel.runtime(form, multi_thread(1));
        runtime.block_on(runtime.spawn(Trap::default().task())).unwrap();
    });
    let report = last_words(child, EventKind::Stall);
    assert!(report.contains("block_in_trap"), "{report}");
}

fn assert_saturation_is_safe(form: Form, builder: fn() -> Builder) {
    assert_survives(in_child(|| {
        let kennel = Kennel::deadly();
        let (runtime, _watch) = kennel.runtime(form, builder());
        // On a handle the silence must pass the limit, so that it is the veto that saves it.
        wait_until("a stall", || {
            for work in [spin, thread::sleep] {
                runtime.block_on(saturate(runtime.handle(), MISS * 4, work));
            }
            let is_stall = |event: &Event| event.kind() == EventKind::Stall;
            form == Form::Built || kennel.events().iter().any(is_stall)
        });
        if form == Form::Built {
            kennel.assert_quiet();
        }
    }));
}

fn a_saturated_worker_is_never_killed(form: Form) {
    assert_saturation_is_safe(form, || multi_thread(1));
}

fn a_saturated_current_thread_runtime_is_never_killed(form: Form) {
    assert_saturation_is_safe(form, current_thread);
}

fn a_saturated_successor_is_not_killed_for_the_sleep_of_its_predecessor(form: Form) {
    assert_survives(in_child(|| {
        let (runtime, _watch) = Kennel::deadly().runtime(form, multi_thread(1));
        let task = runtime.spawn(async {
            let load = saturate(&tokio::runtime::Handle::current(), MISS * 4, thread::sleep);
            block_in_place(|| thread::sleep(MISS * 4));
            load.await;
        });
        runtime.block_on(task).unwrap();
    }));
}

fn a_saturated_worker_survives_a_freeze(form: Form) {
    let mut child = in_child(|| {
        let (runtime, _watch) = Kennel::deadly().runtime(form, multi_thread(1));
        let load = saturate(runtime.handle(), MISS * 10, thread::sleep);
        thread::sleep(MISS * 3);
        eprintln!("saturated");
        runtime.block_on(load);
    });
    child.wait_for_text("saturated");
    child.signal(Signal::STOP);
    thread::sleep(MISS * 4);
    child.signal(Signal::CONT);
    assert_survives(child);
}

fn a_worker_that_waits_for_a_full_blocking_pool_is_not_killed(form: Form) {
    assert_survives(in_child(|| {
        // The stacks must have been read before the limit, which is slow in a debug build.
        let kennel = Kennel::with(Config::default().workers(policy().kill(MISS * 10)));
        let (trap, mut builder) = (Trap::default(), multi_thread(1));
        builder.max_blocking_threads(1);
        let (runtime, _watch) = kennel.runtime(form, builder);
        let filler = trap.clone();
        runtime.spawn_blocking(move || filler.block_in_trap());
        trap.thread();
        let in_place = runtime.spawn(async { block_in_place(|| thread::sleep(MISS * 12)) });
        runtime.block_on(in_place).unwrap();
        trap.open();
        let report = kennel.wait_for(EventKind::Stall, "worker_0").to_string();
        assert!(report.contains("the blocking pool, which may be full"), "{report}");
    }));
}

#[test]
fn a_slow_shutdown_is_not_killed() {
    struct SlowToDrop;

    impl Drop for SlowToDrop {
        fn drop(&mut self) {
            thread::sleep(MISS / 5);
        }
    }

    assert_survives(in_child(|| {
        let kennel = Kennel::deadly();
        let runtime = kennel.dog.build_tokio(&mut multi_thread(1)).unwrap();
        for value in [(); 20].map(|()| SlowToDrop) {
            runtime.spawn(async move { (std::future::pending::<()>().await, value) });
        }
        drop(runtime);
        kennel.assert_quiet();
    }));
}

fn a_runtime_that_nobody_drives_is_never_killed(form: Form) {
    assert_survives(in_child(|| {
        let (runtime, _watch) = Kennel::deadly().runtime(form, current_thread());
        runtime.block_on(async { thread::sleep(MISS * 5 / 4) });
        thread::sleep(MISS * 4);
    }));
}

#[test]
fn a_spinner_is_reported_but_not_killed_on_a_handle() {
    assert_survives(in_child(|| {
        let kennel = Kennel::deadly();
        let (runtime, _watch) = kennel.runtime(Form::Handle, multi_thread(1));
        runtime.block_on(runtime.spawn(async { spin(MISS * 5) })).unwrap();
        kennel.wait_for(EventKind::Stall, "worker_0");
    }));
}

fn assert_spinning_kills(builder: fn() -> Builder) {
    let child = in_child(|| {
        let runtime = Kennel::deadly().dog.build_tokio(&mut builder()).unwrap();
        runtime.block_on(runtime.spawn(async { spin(PATIENCE) })).unwrap();
    });
    let report = last_words(child, EventKind::Kill);
    assert!(report.contains("\"worker_0\""), "{report}");
    // A starved thread may not run for long enough to give its stack.
    assert!(report.contains("spin") || report.contains("starved"), "{report}");
}

#[test]
fn a_spinning_worker_is_killed_on_a_builder() {
    assert_spinning_kills(|| multi_thread(1));
}

#[test]
fn a_spinning_current_thread_runtime_is_killed_on_a_builder() {
    assert_spinning_kills(current_thread);
}

#[test]
fn a_blocked_main_future_is_killed_by_the_main_policy() {
    let child = in_child(|| {
        let kennel = Kennel::with(Config::default().main_thread(policy().kill(MISS * 2)));
        let runtime = multi_thread(1).build().unwrap();
        runtime.block_on(kennel.dog.watch_main(Trap::default().task()));
    });
    let report = last_words(child, EventKind::Kill);
    assert!(report.contains("\"main_thread\"") && report.contains("block_in_trap"), "{report}");
}
