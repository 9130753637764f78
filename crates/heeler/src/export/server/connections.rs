//! Accepts connections and keeps them within bounds.
//!
//! A full house never turns a newcomer away, since it may be a probe. The oldest connection that
//! is not a probe goes instead, which is the one that has been slowest to ask or to read.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::{Body, Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::access::Access;
use super::desk::Desk;
use crate::export::route::{Refusal, Route};
use crate::watch::lock;

/// Each is a file descriptor that the application cannot use.
const MAX_CONNECTIONS: usize = 128;
const MAX_HEAD_BYTES: usize = 32 * 1024;
/// Of answers that their clients have yet to read. One answer alone may be larger.
const MAX_UNSENT_BYTES: usize = 32 << 20;
const HEAD_TIME: Duration = Duration::from_secs(5);
const TOTAL_TIME: Duration = Duration::from_secs(30);
/// A connection always has this long to show that it is a probe.
const SAFE_TIME: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(2);

pub(super) struct Site {
    pub access: Access,
    pub probes: Desk,
    pub reads: Desk,
}

struct Guest {
    arrived: Instant,
    is_probe: AtomicBool,
    unsent: AtomicUsize,
    eviction: Notify,
}

/// The open connections, oldest first.
#[derive(Default)]
struct House(Mutex<Vec<Arc<Guest>>>);

impl House {
    fn enter(&self) -> Arc<Guest> {
        let (is_probe, unsent, eviction) = Default::default();
        let guest = Arc::new(Guest { arrived: Instant::now(), is_probe, unsent, eviction });
        lock(&self.0).push(guest.clone());
        guest
    }

    fn leave(&self, guest: &Arc<Guest>) {
        lock(&self.0).retain(|other| !Arc::ptr_eq(other, guest));
    }

    fn is_over_full(&self) -> bool {
        lock(&self.0).len() > MAX_CONNECTIONS
    }

    /// Closes the oldest connection that is no probe and is `fit`, if there is one.
    fn evict(&self, fit: impl Fn(&Guest) -> bool) -> bool {
        let mut guests = lock(&self.0);
        let oldest = guests.iter().position(|guest| !guest.is_probe.load(Relaxed) && fit(guest));
        oldest.map(|index| guests.remove(index).eviction.notify_one()).is_some()
    }

    async fn make_room(&self) {
        match self.evict(|guest| guest.arrived.elapsed() >= SAFE_TIME) {
            true => tokio::task::yield_now().await,
            false => sleep(RETRY).await,
        }
    }

    fn make_room_for_answer(&self, guest: &Guest, bytes: usize) {
        let unsent = || lock(&self.0).iter().map(|guest| guest.unsent.load(Relaxed)).sum::<usize>();
        while unsent() + bytes > MAX_UNSENT_BYTES
            && self.evict(|other| other.unsent.load(Relaxed) > 0)
        {}
        guest.unsent.store(bytes, Relaxed);
    }
}

pub(super) async fn serve(listener: TcpListener, site: Arc<Site>) {
    let house = Arc::new(House::default());
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                tokio::spawn(attend(stream, house.enter(), house.clone(), site.clone()));
            }
            // Most likely the process is out of file descriptors, and closing one of ours helps.
            Err(_) => {
                house.make_room().await;
                sleep(SAFE_TIME).await;
            }
        }
        while house.is_over_full() {
            house.make_room().await;
        }
    }
}

/// Serves one request. Probes and scrapers come seconds apart, so nothing is kept alive.
async fn attend(stream: TcpStream, guest: Arc<Guest>, house: Arc<House>, site: Arc<Site>) {
    let service = service_fn(|request| async {
        let answer = answer(request, &guest, &site).await;
        let response = answer.unwrap_or_else(|refusal| refusal.into_response().map(Bytes::from));
        house.make_room_for_answer(&guest, response.body().len());
        Ok::<_, Infallible>(response.map(Full::new))
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIME)
        .serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        _ = timeout(TOTAL_TIME, connection) => {}
        () = guest.eviction.notified() => {}
    }
    house.leave(&guest);
}

async fn answer(
    request: Request<Incoming>,
    guest: &Guest,
    site: &Site,
) -> Result<Response<Bytes>, Refusal> {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are served"));
    }
    if !request.body().is_end_stream() {
        return Err(Refusal(StatusCode::PAYLOAD_TOO_LARGE, "a request may not have a body"));
    }
    let route = Route::parse(request.uri().path_and_query().map_or("", |target| target.as_str()))?;
    site.access.check(&route, request.headers())?;
    guest.is_probe.store(route.is_probe(), Relaxed);
    let desk = if route.is_probe() { &site.probes } else { &site.reads };
    let failure = Refusal(StatusCode::INTERNAL_SERVER_ERROR, "the answer could not be worked out");
    desk.ask(route).await.ok_or(failure)
}
