//! The cost of a turn that does nothing, which is all overhead.

use std::future::poll_fn;
use std::hint::black_box;
use std::task::Poll;
use std::time::Instant;

use common::spread;
use heeler::{Config, Watchdog};
use tokio::runtime::{Builder, Handle};

const ROUNDS: usize = 15;
const TURNS: u32 = 100_000;

pub fn run() {
    let start = |stats| Watchdog::builder().config(Config::default().loop_stats(stats)).start();
    let (plain, recording) = (start(false).unwrap(), start(true).unwrap());
    let builder = || {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(1).enable_all();
        builder
    };
    let [unwatched, watched] = [(); 2].map(|()| builder().build().unwrap());
    let _workers = recording.watch_tokio(watched.handle()).unwrap();
    let built = recording.build_tokio(&mut builder()).unwrap();
    let eager = builder().event_interval(1).build().unwrap();

    let rows: [(&str, &dyn Fn() -> f64); 6] = [
        ("`watch_loop`'s two hooks", &|| hooks(&plain)),
        ("The same with statistics", &|| hooks(&recording)),
        ("A Tokio poll, unwatched", &|| polls(unwatched.handle())),
        ("Under `watch_tokio`", &|| polls(watched.handle())),
        ("Under `build_tokio`", &|| polls(built.handle())),
        ("Unwatched, with `event_interval(1)`", &|| polls(eager.handle())),
    ];
    let rounds = [(); ROUNDS].map(|()| rows.map(|(_, measure)| measure()));
    println!("| One empty turn | ns: median (range) |\n|---|---|");
    for (index, (label, _)) in rows.iter().enumerate() {
        println!("| {label} | {} |", spread(&rounds.map(|round| round[index]), 1));
    }
    println!();
}

fn nanos_per_turn(all_turns: impl FnOnce()) -> f64 {
    let started = Instant::now();
    all_turns();
    started.elapsed().as_nanos() as f64 / f64::from(TURNS)
}

fn hooks(dog: &Watchdog) -> f64 {
    let mut watch = dog.watch_loop("loop", "workers").unwrap();
    let nanos = nanos_per_turn(|| (0..TURNS).for_each(|_| _ = watch.poll(None, black_box)));
    watch.finish();
    nanos
}

/// Times a task that wakes itself.
fn polls(runtime: &Handle) -> f64 {
    let mut turns = 0..TURNS;
    let task = poll_fn(move |context| {
        context.waker().wake_by_ref();
        if turns.next().is_some() { Poll::Pending } else { Poll::Ready(()) }
    });
    nanos_per_turn(|| runtime.block_on(runtime.spawn(task)).unwrap())
}
