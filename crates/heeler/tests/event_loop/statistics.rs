use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use heeler::stats::LoopMeasure::*;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use testkit::{PATIENCE, ms, wait_until};
use tokio::time::sleep;

use crate::support::*;

in_both_forms!(
    a_long_poll_is_a_long_turn_and_a_long_stretch,
    time_outside_block_on_is_neither,
    rivals_for_the_cpu_show_as_run_queue_wait,
);

fn stretch(form: Form) -> heeler::stats::LoopMeasure {
    if form == Form::Built { BusyStretch } else { MeanBusyStretch }
}

fn a_long_poll_is_a_long_turn_and_a_long_stretch(form: Form) {
    let kennel = Kennel::new();
    let (runtime, _watch) = kennel.runtime(form, multi_thread(1));
    let task = runtime.spawn(async {
        sleep(ms(200)).await;
        thread::sleep(ms(800));
    });
    runtime.block_on(task).unwrap();
    let measures = kennel.dog.snapshot().loops.remove(0).histograms;
    assert!(measures.iter().map(|entry| entry.0).eq([stretch(form), LongTurn, RunQueueWait]));

    let longest = |measure| kennel.histogram("worker_0", measure).max();
    let least = if form == Form::Built { ms(800) } else { ms(200) };
    wait_until("the stretch", || longest(stretch(form)) >= least);
    wait_until("the turn", || longest(LongTurn) >= ms(300));
}

fn time_outside_block_on_is_neither(form: Form) {
    let kennel = Kennel::new();
    let (runtime, _watch) = kennel.runtime(form, current_thread());
    let ticks = || async {
        for _ in 0..5 {
            sleep(ms(30)).await;
        }
    };
    runtime.block_on(kennel.dog.watch_main(ticks()));
    thread::sleep(MISS * 2);
    runtime.block_on(kennel.dog.watch_main(ticks()));
    assert!(kennel.histogram("worker_0", stretch(form)).count() > 0);
    for measure in [stretch(form), LongTurn] {
        let histogram = kennel.histogram("worker_0", measure);
        assert!(histogram.max() < MISS, "{measure:?}: {histogram:?}");
    }
}

fn rivals_for_the_cpu_show_as_run_queue_wait(form: Form) {
    let kennel = Kennel::new();
    let mut one_cpu = CpuSet::new();
    one_cpu.set(sched_getcpu());
    let pin = move || sched_setaffinity(None, &one_cpu).unwrap();
    let mut builder = multi_thread(1);
    builder.on_thread_start(pin);
    let (runtime, _watch) = kennel.runtime(form, builder);
    runtime.spawn(async {
        loop {
            spin(ms(5));
            tokio::task::yield_now().await;
        }
    });
    let (is_over, started) = (AtomicBool::new(false), std::time::Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| {
            pin();
            while !is_over.load(SeqCst) && started.elapsed() < PATIENCE {
                spin(ms(1));
            }
        });
        wait_until("a wait", || kennel.histogram("worker_0", RunQueueWait).max() > ms(1) / 2);
        is_over.store(true, SeqCst);
    });
}
