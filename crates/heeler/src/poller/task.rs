//! Rounds as Tokio tasks.

use std::fmt::Display;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use super::Poller;
use super::round::{Job, Outcome, Round, Runner};
use super::supervisor::{Stopper, Supervisor};
use crate::watch::lock;
use crate::{Error, Result, Watchdog};

impl Poller {
    /// Runs each round as a task on the current Tokio runtime. Errors and panics are counted and
    /// retried. A round is cancelled when the lock is lost, and on a restart.
    pub fn spawn_task<E: Display, F: Future<Output = Result<(), E>> + Send + 'static>(
        self,
        dog: &Watchdog,
        round: impl FnMut(Round) -> F + Send + 'static,
    ) -> Result<PollerTask> {
        let runtime = Handle::try_current().map_err(|error| {
            Error::new(error).context(format_args!("cannot start the poller {:?}", self.name))
        })?;
        let runner = Tasks { runtime, make: Arc::new(Mutex::new(round)), current: None };
        let (done, ended) = oneshot::channel();
        let stopper = Supervisor::spawn(self, dog, runner, move |result| drop(done.send(result)))?;
        Ok(PollerTask { stopper, ended })
    }
}

struct Tasks<M> {
    runtime: Handle,
    make: Arc<Mutex<M>>,
    current: Option<AbortHandle>,
}

impl<E, F, M> Runner for Tasks<M>
where
    E: Display,
    F: Future<Output = Result<(), E>> + Send + 'static,
    M: FnMut(Round) -> F + Send + 'static,
{
    fn start(&mut self, mut job: Job) {
        let (make, round, whereabouts) =
            (self.make.clone(), job.round.clone(), job.whereabouts.clone());
        let work = async move {
            let mut work = pin!(async move {
                let work = lock(&make)(round);
                work.await
            });
            poll_fn(|context| match whereabouts.enter(|| work.as_mut().poll(context)) {
                Ok(Poll::Pending) => Poll::Pending,
                Ok(Poll::Ready(result)) => Poll::Ready(Outcome::of(Ok(result))),
                Err(panic) => Poll::Ready(Outcome::of::<E>(Err(panic))),
            })
            .await
        };
        let task = self.runtime.spawn(async move {
            #[cfg(feature = "lock")]
            if let Some(hold) = job.round.hold.clone() {
                let lost = |loss| Outcome::Error(format!("the lock was lost: {loss}"));
                job.outcome = hold.while_held(work).await.unwrap_or_else(lost);
                return drop(job);
            }
            job.outcome = work.await;
            drop(job);
        });
        self.current = Some(task.abort_handle());
    }

    fn abandon(&mut self) {
        self.current.take().iter().for_each(AbortHandle::abort);
    }
}

/// A poller that runs on Tokio. Dropping this leaves it running.
#[derive(Debug)]
pub struct PollerTask {
    stopper: Stopper,
    ended: oneshot::Receiver<Result<()>>,
}

impl PollerTask {
    /// Starts no further round, waits for the one under way and releases the lock.
    ///
    /// It is an error if the poller had given up.
    pub async fn stop(self) -> Result<()> {
        self.stopper.stop();
        self.join().await
    }

    /// Waits for as long as the poller runs, which is until it gives up.
    pub async fn join(self) -> Result<()> {
        self.ended.await.unwrap_or_else(|_| Err(Error::new("the poller's supervisor panicked")))
    }
}
