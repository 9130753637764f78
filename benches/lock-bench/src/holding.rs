//! What it costs to keep many locks, and whether any is lost.

use std::time::{Duration, Instant};

use common::{cpu_time, resident_bytes, spread};
use heeler::lock::Locks;
use testkit::redis::Server;

const TASKS: usize = 1000;
/// The renewal period of the default lease.
const PERIOD: Duration = Duration::from_secs(10);
/// Longer than the lease, so that a lock which is not renewed is gone by the end.
const PERIODS: usize = 4;

pub fn run(count: usize) {
    let server = Server::start();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let locks = runtime.block_on(Locks::connect(server.url())).unwrap();
    let started = Instant::now();
    let take_share = |first: usize| {
        let locks = locks.clone();
        runtime.spawn(async move {
            let mut guards = Vec::new();
            for id in (first..count).step_by(TASKS) {
                guards.push(locks.lock(format!("bench:{id}")).acquire().await.unwrap());
            }
            guards
        })
    };
    let tasks: Vec<_> = (0..TASKS).map(take_share).collect();
    let guards: Vec<_> = tasks.into_iter().flat_map(|it| runtime.block_on(it).unwrap()).collect();
    println!("{count} locks taken in {:.1?}", started.elapsed());

    let us = std::process::id();
    let cpu = || [cpu_time(server.id(), ""), cpu_time(us, "")];
    let mut shares = [Vec::new(), Vec::new()];
    for _ in 0..PERIODS {
        let before = cpu();
        std::thread::sleep(PERIOD);
        for ((shares, before), after) in shares.iter_mut().zip(before).zip(cpu()) {
            shares.push(100.0 * (after - before).div_duration_f64(PERIOD));
        }
    }
    println!("% of a core: Redis {}, client {}", spread(&shares[0], 2), spread(&shares[1], 2));
    println!("client memory: {} bytes a lock", resident_bytes(us) / count as u64);
    let lost = guards.iter().filter(|guard| guard.check().is_err()).count();
    println!("lost: {lost}; keys in Redis: {}", server.query::<usize>(&["DBSIZE"]));
    // The server is about to go, and the locks with it.
    std::mem::forget(guards);
}
