//! The queue of requests from one runtime to one server, and the tasks that send them in batches.
//!
//! The tasks run on the caller's own runtime, so a lone request crosses no thread, and a runtime
//! that is stuck holds up only its own requests. Whatever arrives while a batch is out forms the
//! next one. Further tasks, each with its own connection, let client and server work at once.

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::Value;
use tokio::runtime::{self, Handle, RuntimeFlavor};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, Sleep};

use super::address::Node;
use super::connection::{Dialer, ServerId, silence, unreachable};
use super::request::{Action, Holder, Request};
use super::session::{REPLICA_WAIT, Session};
use crate::lock::clock::Moment;
use crate::lock::{Error, ErrorKind, Result};
use crate::watch::lock as locked;

/// Keeps a script to about a millisecond of the server's time at most.
const MAX_BATCH: usize = 512;
/// Fewer requests than this are not worth a round trip of their own.
const MIN_SPLIT: usize = 8;
const IDLE_LIFE: Duration = Duration::from_secs(30);

pub struct Answer {
    pub outcome: Value,
    /// Just before the request left.
    pub sent: Moment,
    pub server: ServerId,
}

pub struct Job {
    pub request: Request,
    /// Follows a cluster's `ASK` redirection.
    pub is_asking: bool,
    /// Known only where the server cares.
    pub slot: u16,
    pub outcome: Value,
    timeout: Duration,
    caller: Option<oneshot::Sender<Result<Answer>>>,
}

pub struct Lane {
    pub runtime: runtime::Id,
    pub node: Node,
    dialer: Arc<Dialer>,
    max_workers: usize,
    queue: Mutex<Queue>,
    has_work: Notify,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    workers: usize,
    busy_workers: usize,
    jobs_in_flight: usize,
    is_closed: bool,
}

impl Lane {
    pub fn new(runtime: &Handle, node: Node, dialer: Arc<Dialer>) -> Self {
        // Smaller batches cost the server more, but keep several threads from falling asleep.
        let max_workers =
            if runtime.runtime_flavor() == RuntimeFlavor::CurrentThread { 2 } else { 4 };
        Self {
            runtime: runtime.id(),
            node,
            dialer,
            max_workers,
            queue: Mutex::default(),
            has_work: Notify::new(),
        }
    }

    /// Sends `request` once. The lane must belong to the current runtime.
    pub async fn send(
        self: &Arc<Self>,
        request: Request,
        is_asking: bool,
        timeout: Duration,
    ) -> Result<Answer> {
        let (caller, answer) = oneshot::channel();
        let (outcome, caller) = (Value::Nil, Some(caller));
        self.push(Job { request, is_asking, slot: 0, outcome, timeout, caller });
        answer.await.unwrap_or_else(|_| Err(unreachable(&self.node, "the runtime has shut down")))
    }

    fn push(self: &Arc<Self>, job: Job) {
        let mut queue = locked(&self.queue);
        queue.jobs.push_back(job);
        if queue.jobs.len() == 1 {
            self.summon_worker(queue);
        }
    }

    fn summon_worker(self: &Arc<Self>, mut queue: std::sync::MutexGuard<'_, Queue>) {
        if queue.busy_workers < queue.workers {
            drop(queue);
            // The one that worked last, so that a lone caller keeps to one connection.
            self.has_work.notify_last();
        } else if queue.workers < self.max_workers {
            queue.workers += 1;
            drop(queue);
            let lane = Arc::clone(self);
            let worker = Worker { lane, session: None, batch: Vec::new(), in_flight: None };
            tokio::spawn(worker.run());
        }
    }

    /// Ends the workers once the queue is empty.
    pub fn close(&self) {
        locked(&self.queue).is_closed = true;
        self.has_work.notify_waiters();
    }
}

struct Worker {
    lane: Arc<Lane>,
    session: Option<Session>,
    batch: Vec<Job>,
    /// The size of the batch that the queue counts as out with this worker.
    in_flight: Option<usize>,
}

impl Worker {
    async fn run(mut self) {
        // One timer that is only ever pushed back costs far less than one for each batch.
        let mut timer = pin!(tokio::time::sleep(self.lane.dialer.timeout));
        while self.wait_for_batch(timer.as_mut()).await {
            let size = self.batch.len();
            if let Err(error) = self.send_batch(timer.as_mut()).await {
                if self.session.take().is_some() {
                    self.lane.dialer.note_break();
                }
                // Failing the queue too keeps callers from waiting out one timeout after another.
                let queued = std::mem::take(&mut locked(&self.lane.queue).jobs);
                let jobs = self.batch.drain(..).chain(queued);
                jobs.filter_map(|job| job.caller).for_each(|it| drop(it.send(Err(error.clone()))));
            }
            self.land(&mut locked(&Arc::clone(&self.lane).queue));
            if size > 1 {
                // The callers just woken will fill the next batch.
                tokio::task::yield_now().await;
            }
        }
    }

    fn land(&mut self, queue: &mut Queue) {
        if let Some(size) = self.in_flight.take() {
            queue.busy_workers -= 1;
            queue.jobs_in_flight -= size;
        }
    }

    /// Gives `false` when the worker should end.
    async fn wait_for_batch(&mut self, mut timer: Pin<&mut Sleep>) -> bool {
        let lane = Arc::clone(&self.lane);
        let mut idle = Duration::ZERO;
        loop {
            let has_work = lane.has_work.notified();
            {
                let mut queue = locked(&lane.queue);
                if !queue.jobs.is_empty() {
                    self.take_batch(&mut queue);
                    if !queue.jobs.is_empty() {
                        lane.summon_worker(queue);
                    }
                    return true;
                }
                if queue.is_closed || idle >= IDLE_LIFE {
                    return false;
                }
            }
            tokio::select! {
                biased;
                () = has_work => {}
                () = timer.as_mut() => {
                    idle += lane.dialer.timeout;
                    timer.as_mut().reset(Instant::now() + lane.dialer.timeout);
                }
            }
        }
    }

    /// Takes at most an even share of all the work, which leaves some for the other workers.
    fn take_batch(&mut self, queue: &mut Queue) {
        let share = (queue.jobs.len() + queue.jobs_in_flight).div_ceil(self.lane.max_workers);
        let size = queue.jobs.len().min(share.clamp(MIN_SPLIT, MAX_BATCH));
        let is_abandoned = |job: &Job| {
            let is_unwanted = job.caller.as_ref().is_some_and(oneshot::Sender::is_closed);
            is_unwanted && job.request.action.new_claim().is_some()
        };
        self.batch.extend(queue.jobs.drain(..size).filter(|job| !is_abandoned(job)));
        queue.busy_workers += 1;
        queue.jobs_in_flight += size;
        self.in_flight = Some(size);
    }

    async fn send_batch(&mut self, mut timer: Pin<&mut Sleep>) -> Result<()> {
        let Self { lane, session, batch, .. } = self;
        let Some(timeout) = batch.iter().map(|job| job.timeout).min() else { return Ok(()) };
        let (dialer, deadline) = (&*lane.dialer, Instant::now() + timeout);
        let late = || Err(silence(&lane.node, timeout));
        timer.as_mut().reset(deadline);
        // Nothing drives a blocking client between calls, so this worker may have overslept. By now
        // a firewall may have dropped the connection without a word.
        session.take_if(|live| Moment::now() - live.last_used > IDLE_LIFE);
        let live = match session {
            Some(live) => live,
            None => tokio::select! {
                biased;
                connection = Box::pin(dialer.dial(&lane.node)) => {
                    session.insert(Session::new(connection?, dialer))
                }
                () = timer.as_mut() => return late(),
            },
        };
        let (sent, server) = (Moment::now(), dialer.server_id(&live.connection));
        live.last_used = sent;
        tokio::select! {
            biased;
            ran = live.run(batch, dialer) => ran?,
            () = timer.as_mut() => return late(),
        }

        let is_demoted = batch.iter().any(is_read_only);
        // A master on the wrong side of a partition would renew for as long as that lasts.
        let insists = dialer.may_be_cut_off.load(Relaxed);
        let needs_replicas = |Job { request: Request { action, .. }, outcome, .. }: &Job| {
            action.needs_replicas(outcome) || (insists && action.extends(outcome))
        };
        for job in batch.extract_if(.., |job| !needs_replicas(job)) {
            answer(lane, job, sent, server);
        }
        if !batch.is_empty() {
            let mut replicated = pin!(live.replicate(sent, insists, dialer));
            let is_replicated = loop {
                tokio::select! {
                    biased;
                    is_replicated = &mut replicated => break is_replicated?,
                    () = timer.as_mut() => match timer.deadline() > deadline {
                        true => return late(),
                        false => timer.as_mut().reset(deadline + REPLICA_WAIT),
                    },
                }
            };
            for mut job in batch.drain(..) {
                // With its caller gone, the job's lock is taken back.
                if let Some(caller) = job.caller.take_if(|_| !is_replicated) {
                    let _ = caller.send(Err(not_replicated(&lane.node)));
                }
                answer(lane, job, sent, server);
            }
        }
        if is_demoted {
            // The host's name may lead to the new master by now.
            *session = None;
        }
        Ok(())
    }
}

fn is_read_only(job: &Job) -> bool {
    matches!(&job.outcome, Value::ServerError(error) if error.code() == "READONLY")
}

fn not_replicated(node: &Node) -> Error {
    let fault = format_args!("no replica of {node} acknowledged");
    Error::new(ErrorKind::NotReplicated, fault)
}

/// Hands over the outcome, or takes back a lock whose caller has gone.
///
/// A caller that leaves sends a release of its own, but that can overtake the acquisition.
fn answer(lane: &Arc<Lane>, mut job: Job, sent: Moment, server: ServerId) {
    let is_granted = job.request.action.needs_replicas(&job.outcome);
    let outcome = std::mem::replace(&mut job.outcome, Value::Nil);
    let caller = job.caller.take();
    let is_heard = caller.is_some_and(|it| it.send(Ok(Answer { outcome, sent, server })).is_ok());
    if let Some(claim) = job.request.action.new_claim().filter(|_| is_granted && !is_heard) {
        job.request.action = Action::Release { owner: Holder::Own(claim), announces: true };
        lane.push(job);
    }
}

impl Drop for Worker {
    /// Also runs when the runtime shuts down. Callers of jobs dropped here send them again.
    fn drop(&mut self) {
        let lane = Arc::clone(&self.lane);
        let mut queue = locked(&lane.queue);
        self.land(&mut queue);
        queue.workers -= 1;
        let orphans = std::mem::take(&mut queue.jobs);
        drop(queue);
        drop(orphans);
    }
}
