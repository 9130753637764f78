//! The Rust contenders, each in a process of its own.

use std::time::{Duration, Instant};

use heeler::lock::{Locks, blocking};
use rslock::LockManager;
use tokio::runtime::{Builder, Runtime};

const LEASE: Duration = Duration::from_secs(30);

#[derive(Clone)]
enum Client {
    Heeler(Locks),
    Rslock(LockManager),
}

pub fn serve(label: &str, url: &str) {
    let mut runtime = match label.ends_with("one thread") {
        true => Builder::new_current_thread(),
        false => Builder::new_multi_thread(),
    };
    let runtime = runtime.enable_all().build().unwrap();
    let client = match label.starts_with("heeler") {
        true => Client::Heeler(runtime.block_on(Locks::connect(url)).unwrap()),
        false => Client::Rslock(LockManager::new(vec![url])),
    };
    println!("ready");
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let [_, workload, callers, millis] = line.split(' ').collect::<Vec<_>>()[..] else {
            return;
        };
        let end = Instant::now() + Duration::from_millis(millis.parse().unwrap());
        let names =
            (0..callers.parse().unwrap()).map(|id: u32| match workload.starts_with("shared") {
                true => "bench:shared".to_owned(),
                false => format!("bench:{id}"),
            });
        let waits = match &client {
            Client::Heeler(locks) if workload.ends_with("-threads") => {
                on_threads(&locks.blocking(), names, end)
            }
            _ => on_tasks(&runtime, &client, names, end),
        };
        let waits: Vec<_> = waits.iter().map(|wait| wait.as_micros().to_string()).collect();
        println!("{}", waits.join(" "));
    }
}

fn on_tasks(
    runtime: &Runtime,
    client: &Client,
    names: impl Iterator<Item = String>,
    end: Instant,
) -> Vec<Duration> {
    let tasks: Vec<_> =
        names.map(|name| runtime.spawn(take_turns(client.clone(), name, end))).collect();
    tasks.into_iter().flat_map(|task| runtime.block_on(task).unwrap()).collect()
}

async fn take_turns(client: Client, name: String, end: Instant) -> Vec<Duration> {
    let mut waits = Vec::new();
    while let Some(began) = now_before(end) {
        match &client {
            Client::Heeler(locks) => {
                let guard = locks.lock(&name).acquire().await.unwrap();
                waits.push(began.elapsed());
                guard.release().await.unwrap();
            }
            Client::Rslock(manager) => {
                let lock = manager.lock(name.as_str(), LEASE).await.unwrap();
                waits.push(began.elapsed());
                manager.unlock(&lock).await;
            }
        }
    }
    waits
}

fn on_threads(
    locks: &blocking::Locks,
    names: impl Iterator<Item = String>,
    end: Instant,
) -> Vec<Duration> {
    let take_turns = |name: String| {
        let turn = |began: Instant| {
            let guard = locks.lock(&name).acquire().unwrap();
            let wait = began.elapsed();
            guard.release().unwrap();
            wait
        };
        std::iter::from_fn(|| now_before(end)).map(turn).collect::<Vec<_>>()
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = names.map(|name| scope.spawn(move || take_turns(name))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

fn now_before(end: Instant) -> Option<Instant> {
    Some(Instant::now()).filter(|now| *now < end)
}
