//! Rounds on a thread.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};

use super::round::{Job, Outcome, Round, Runner};
use super::supervisor::{Stopper, Supervisor};
use super::{OnStall, Poller};
use crate::watch::lock;
use crate::{Error, Result, Watchdog};

impl Poller {
    /// Runs `round` on a thread of its own. Errors and panics are counted and retried.
    ///
    /// A stuck thread takes `round` with it, so [`OnStall::Restart`] needs
    /// [`spawn_with`](Self::spawn_with).
    pub fn spawn<E: Display>(
        self,
        dog: &Watchdog,
        round: impl FnMut(&Round) -> Result<(), E> + Send + 'static,
    ) -> Result<PollerThread> {
        if self.on_stall == OnStall::Restart {
            return Err(Error::new(format_args!(
                "the poller {:?} cannot replace a stuck thread; start it with spawn_with",
                self.name
            )));
        }
        let round = Arc::new(Mutex::new(round));
        self.spawn_with(dog, move || {
            let round = round.clone();
            move |this: &Round| lock(&round)(this)
        })
    }

    /// Like [`spawn`](Self::spawn), but each thread calls `make` for a round function of its own.
    pub fn spawn_with<E: Display, R: FnMut(&Round) -> Result<(), E>>(
        self,
        dog: &Watchdog,
        make: impl Fn() -> R + Send + Sync + 'static,
    ) -> Result<PollerThread> {
        let work = move |jobs: Receiver<Job>| {
            let mut round = None;
            for mut job in jobs {
                let result = job.whereabouts.enter(|| round.get_or_insert_with(&make)(&job.round));
                job.outcome = Outcome::of(result);
            }
        };
        let name = self.name.replace('\0', "");
        let (done, ended) = mpsc::sync_channel(1);
        let runner = Threads { name, work: Arc::new(work), jobs: None };
        let stopper = Supervisor::spawn(self, dog, runner, move |result| drop(done.send(result)))?;
        Ok(PollerThread { stopper, ended })
    }
}

struct Threads {
    name: String,
    work: Arc<dyn Fn(Receiver<Job>) + Send + Sync>,
    jobs: Option<Sender<Job>>,
}

impl Runner for Threads {
    fn start(&mut self, job: Job) {
        let jobs = self.jobs.get_or_insert_with(|| {
            let ((jobs, queue), work) = (mpsc::channel(), self.work.clone());
            // Without a thread the job is dropped, which tells the supervisor.
            let _ = std::thread::Builder::new().name(self.name.clone()).spawn(move || work(queue));
            jobs
        });
        let _ = jobs.send(job);
    }

    /// The old thread finds its queue closed if it ever comes back, and ends.
    fn abandon(&mut self) {
        self.jobs = None;
    }
}

/// A poller that runs on a thread. Dropping this leaves it running.
#[derive(Debug)]
pub struct PollerThread {
    stopper: Stopper,
    ended: Receiver<Result<()>>,
}

impl PollerThread {
    /// Starts no further round, waits for the one under way and releases the lock.
    ///
    /// It is an error if the poller had given up.
    pub fn stop(self) -> Result<()> {
        self.stopper.stop();
        self.join()
    }

    /// Waits for as long as the poller runs, which is until it gives up.
    pub fn join(self) -> Result<()> {
        self.ended.recv().unwrap_or_else(|_| Err(Error::new("the poller's supervisor panicked")))
    }
}
