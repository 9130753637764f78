//! The Rust clients, each in a process of its own.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use heeler::lock::Locks;
use heeler::{TaskWatch, Watchdog};
use rslock::LockManager;
use tokio::runtime::Builder;

const LEASE: Duration = Duration::from_secs(30);

#[derive(Clone)]
enum Client {
    Heeler(Locks),
    Rslock(LockManager),
    /// The least that any lock costs a lone caller: two round trips, with no runtime.
    Bare(Arc<TcpStream>),
}

/// One caller's part in a round.
struct Caller {
    name: String,
    end: Instant,
    is_fenced: bool,
    drops_guards: bool,
    watch: Option<TaskWatch>,
}

pub fn serve(client: &str, url: &str) {
    let dog = Watchdog::start().unwrap();
    let [one_thread, workers] =
        [Builder::new_current_thread(), Builder::new_multi_thread()].map(|mut runtime| {
            let runtime = runtime.enable_all().build().unwrap();
            let client = runtime.block_on(connect(client, url));
            (runtime, client)
        });
    println!("ready");
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let ["bench", names, callers, millis, options @ ..] =
            &line.split(' ').collect::<Vec<_>>()[..]
        else {
            panic!("unknown command {line:?}");
        };
        let has = |option| options.contains(&option);
        let (runtime, client) = if has("workers") { &workers } else { &one_thread };
        let started = Instant::now();
        let callers = (0..callers.parse().unwrap()).map(|id: u32| Caller {
            name: if *names == "shared" { "bench:shared".into() } else { format!("bench:{id}") },
            end: started + Duration::from_millis(millis.parse().unwrap()),
            is_fenced: has("fenced"),
            drops_guards: has("dropped"),
            watch: has("bound").then(|| dog.watch_task("caller", LEASE).unwrap()),
        });
        let waits: Vec<_> = match client {
            Client::Heeler(locks) if has("blocking") => std::thread::scope(|scope| {
                let threads: Vec<_> = callers.map(|it| scope.spawn(|| it.block(locks))).collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).collect()
            }),
            _ => {
                let tasks: Vec<_> =
                    callers.map(|it| runtime.spawn(it.run(client.clone()))).collect();
                tasks.into_iter().map(|task| runtime.block_on(task).unwrap()).collect()
            }
        };
        let times = [started.elapsed()].into_iter().chain(waits.concat());
        println!("{}", times.map(|it| it.as_micros().to_string()).collect::<Vec<_>>().join(" "));
    }
}

async fn connect(client: &str, url: &str) -> Client {
    match (client, url.strip_prefix("redis+cluster://")) {
        ("heeler", _) => Client::Heeler(Locks::connect(url).await.unwrap()),
        ("heeler-sharded", _) => {
            Client::Heeler(Locks::connect(format!("{url}?channels=sharded")).await.unwrap())
        }
        ("bare", _) => {
            let socket = TcpStream::connect(url.trim_start_matches("redis://")).unwrap();
            Client::Bare(Arc::new(socket))
        }
        (_, None) => Client::Rslock(LockManager::new(vec![url])),
        (_, Some(hosts)) => {
            let urls = hosts.split(',').map(|host| format!("redis://{host}")).collect();
            Client::Rslock(LockManager::new_cluster(urls).unwrap())
        }
    }
}

impl Caller {
    fn next_turn(&self) -> Option<Instant> {
        Some(Instant::now()).filter(|now| *now < self.end)
    }

    async fn run(self, client: Client) -> Vec<Duration> {
        let mut waits = Vec::new();
        while let Some(began) = self.next_turn() {
            match &client {
                Client::Heeler(locks) => {
                    let mut lock = locks.lock(&self.name);
                    if self.is_fenced {
                        lock = lock.fenced();
                    }
                    if let Some(watch) = &self.watch {
                        watch.beat();
                        lock = lock.bound_to(watch);
                    }
                    let guard = lock.acquire().await.unwrap();
                    waits.push(began.elapsed());
                    if !self.drops_guards {
                        guard.release().await.unwrap();
                    }
                }
                Client::Rslock(manager) => {
                    let lock = manager.lock(self.name.as_str(), LEASE).await.unwrap();
                    waits.push(began.elapsed());
                    manager.unlock(&lock).await;
                }
                Client::Bare(socket) => {
                    for _ in 0..2 {
                        (&**socket).write_all(b"PING\r\n").unwrap();
                        (&**socket).read_exact(&mut [0; b"+PONG\r\n".len()]).unwrap();
                    }
                    waits.push(began.elapsed());
                }
            }
        }
        if let Client::Heeler(locks) = &client
            && self.drops_guards
        {
            // Waits for the last release, which would otherwise fall in another's round.
            locks.lock(&self.name).is_locked().await.unwrap();
        }
        self.watch.into_iter().for_each(TaskWatch::finish);
        waits
    }

    fn block(self, locks: &Locks) -> Vec<Duration> {
        let (locks, mut waits) = (locks.blocking(), Vec::new());
        while let Some(began) = self.next_turn() {
            let guard = locks.lock(&self.name).acquire().unwrap();
            waits.push(began.elapsed());
            if !self.drops_guards {
                guard.release().unwrap();
            }
        }
        waits
    }
}
