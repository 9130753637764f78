//! A thread that works out answers, so that the one moving bytes never waits.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::Response;
use hyper::body::Bytes;
use tokio::sync::oneshot;

use crate::Result;
use crate::export::Exporter;
use crate::export::route::Route;
use crate::watch::{lock, spawn};

const IDLE_CHORE: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_millis(200);

type Question = (Route, oneshot::Sender<Response<Bytes>>);

/// Its thread ends when this is dropped.
pub(super) struct Desk {
    /// No longer than the list of connections.
    waiting: Arc<Mutex<Vec<Question>>>,
    bell: SyncSender<()>,
}

impl Desk {
    /// Runs `chore` now and then while nobody asks, and drops `running` last of all.
    pub fn open(
        name: &str,
        exporter: Exporter,
        chore: fn(&Exporter),
        running: Sender<()>,
    ) -> Result<Self> {
        let (bell, rung) = mpsc::sync_channel(1);
        let desk = Self { waiting: Arc::default(), bell };
        let waiting = desk.waiting.clone();
        spawn(name, move || {
            loop {
                match rung.recv_timeout(IDLE_CHORE) {
                    Ok(()) => while answer_next(&exporter, &waiting) {},
                    Err(RecvTimeoutError::Timeout) => chore(&exporter),
                    Err(RecvTimeoutError::Disconnected) => break,
                }
            }
            drop(exporter);
            drop(running);
        })?;
        Ok(desk)
    }

    pub async fn ask(&self, route: Route) -> Option<Response<Bytes>> {
        let (reply, answer) = oneshot::channel();
        {
            let mut waiting = lock(&self.waiting);
            waiting.retain(|(_, reply)| !reply.is_closed());
            waiting.push((route, reply));
        }
        let _ = self.bell.try_send(());
        answer.await.ok()
    }
}

/// Answers the oldest question and all that are the same, and says whether there was one.
fn answer_next(exporter: &Exporter, waiting: &Mutex<Vec<Question>>) -> bool {
    let mut waiting = lock(waiting);
    let wanted = waiting.iter().find(|(_, reply)| !reply.is_closed());
    let Some((route, _)) = wanted else { return false };
    let route = route.clone();
    let askers: Vec<_> = waiting.extract_if(.., |(other, _)| *other == route).collect();
    drop(waiting);

    let started = Instant::now();
    if let Ok(response) = catch_unwind(AssertUnwindSafe(|| exporter.answer(&route))) {
        let response = response.map(Bytes::from);
        askers.into_iter().for_each(|(_, reply)| drop(reply.send(response.clone())));
    }
    // Each answer takes some of the scanner's time. Resting for as long leaves it time to scan
    // under any flood of requests.
    std::thread::sleep(started.elapsed().min(LONGEST_REST));
    true
}
