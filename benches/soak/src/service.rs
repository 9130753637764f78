//! The service under soak. Watches, deadlines and lock names keep coming and going, and one poller
//! hangs on purpose, so that reports, alerts, restarts and handovers run too.

use std::any::Any;
use std::io;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, sleep};

use heeler::alert::Sink;
use heeler::export::{Server, Statsd};
use heeler::lock::Locks;
use heeler::poller::{OnStall, Poller};
use heeler::restart::Budget;
use heeler::{Config, Event, Log, Watchdog};
use testkit::{ms, redis};

pub static DONE: AtomicU64 = AtomicU64::new(0);
pub static HANGS: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Heard {
    pub planned: u64,
    pub false_alarms: Vec<Event>,
}

impl Heard {
    fn note(&mut self, event: &Event) {
        if !event.kind().is_alarm() {
        } else if event.watch() == "hangs" && event.to_string().contains("hang_on_purpose") {
            self.planned += 1;
        } else {
            self.false_alarms.push(event.clone());
        }
    }
}

pub struct Service {
    pub dog: Watchdog,
    pub heard: Arc<Mutex<Heard>>,
    _parts: Box<dyn Any>,
}

impl Service {
    pub fn start() -> Self {
        let heard = Arc::new(Mutex::new(Heard::default()));
        let noted = heard.clone();
        let dog = Watchdog::builder()
            .config(Config::default().loop_stats(true))
            .log(Log::Tracing)
            .alert(webhook())
            .on_event(move |event| noted.lock().unwrap().note(event))
            .start()
            .unwrap();
        let redis = redis::Server::start();
        let locks = Locks::builder(redis.url()).lease(ms(6000)).watchdog(&dog).build().unwrap();

        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = dog.build_tokio(runtime.enable_all()).unwrap();
        runtime.block_on(async {
            (0..16).for_each(|_| _ = tokio::spawn(serve(dog.clone(), locks.clone())));
            let poller = Poller::new("steady", ms(50)).grace(ms(2000)).lock(locks.lock("steady"));
            poller.spawn_task(&dog, |_| async { io::Result::Ok(()) }).unwrap();
        });
        start_loop(dog.clone());
        start_hanging(&dog, &locks);

        scrape(Server::builder("127.0.0.1:0").start(&dog).unwrap());
        let collector = UdpSocket::bind("127.0.0.1:0").unwrap();
        let statsd = Statsd::to(collector.local_addr().unwrap().to_string()).interval(ms(1000));
        let statsd = statsd.start(&dog).unwrap();
        Self { dog, heard, _parts: Box::new((runtime, statsd, collector, redis)) }
    }
}

fn webhook() -> Sink {
    let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
    let sink = Sink::new("webhook", &format!("http://{}/", server.server_addr())).unwrap();
    thread::spawn(move || {
        for request in server.incoming_requests() {
            request.respond(tiny_http::Response::empty(204)).unwrap();
        }
    });
    sink
}

/// Each request has a watch and a lock of its own, and all of them contend for one more.
async fn serve(dog: Watchdog, locks: Locks) {
    loop {
        let name = format!("request {}", DONE.fetch_add(1, Relaxed));
        let watch = dog.watch_task(&name, ms(5000)).unwrap();
        let _own = locks.lock(&name).bound_to(&watch).acquire().await.unwrap();
        locks.lock("shared").fenced().acquire().await.unwrap().release().await.unwrap();
        tokio::time::sleep(ms(50)).await;
        watch.finish();
    }
}

fn start_loop(dog: Watchdog) {
    thread::spawn(move || {
        let mut watch = dog.watch_loop("by_hand", "workers").unwrap();
        loop {
            watch.poll(Some(ms(5)), |timeout| timeout.map(sleep));
            let name = format!("callback {}", DONE.fetch_add(1, Relaxed));
            drop(dog.deadline(name, ms(1000)).unwrap());
        }
    });
}

fn start_hanging(dog: &Watchdog, locks: &Locks) {
    let poller = Poller::new("hangs", ms(100)).grace(ms(1000)).lock(locks.lock("hangs"));
    let poller = poller.on_stall(OnStall::Restart).restart_budget(Budget::new(10, ms(10_000)));
    let make_round = || {
        let mut rounds = 0;
        move |_: &_| {
            rounds += 1;
            if rounds == 50 {
                hang_on_purpose();
            }
            io::Result::Ok(())
        }
    };
    poller.spawn_with(dog, make_round).unwrap();
}

#[inline(never)]
fn hang_on_purpose() {
    HANGS.fetch_add(1, Relaxed);
    sleep(ms(2500));
    DONE.fetch_add(1, Relaxed);
}

fn scrape(server: Server) {
    let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build();
    let agent = agent.new_agent();
    thread::spawn(move || {
        for path in ["/", "/healthz", "/readyz", "/metrics", "/stats", "/status"].iter().cycle() {
            let url = format!("http://{}{path}", server.local_addr());
            agent.get(url).call().unwrap().body_mut().read_to_vec().unwrap();
            sleep(ms(100));
        }
    });
}
