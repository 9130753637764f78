//! Runs batches of requests on one connection.

use std::ops::Range;
use std::time::Duration;

use redis::{Value, cmd};

use super::connection::{Connection, Dialer, decode, refusal};
use super::lane::Job;
use super::request::Encoder;
use crate::lock::Result;
use crate::lock::clock::Moment;
use crate::lock::report::Refusal;

/// How long replicas get to acknowledge a write.
pub const REPLICA_WAIT: Duration = Duration::from_secs(1);
/// How long a count of the replicas is trusted.
const REPLICA_COUNT_LIFE: Duration = Duration::from_secs(1);

pub struct Session {
    pub connection: Connection,
    pub last_used: Moment,
    encoder: Encoder,
    /// The server takes only scripts whose keys share a slot.
    is_slotted: bool,
    replicas: u64,
    recount_replicas_at: Moment,
}

/// Neighbouring jobs that go in one script call.
struct Call {
    jobs: Range<usize>,
    with_source: bool,
}

impl Session {
    pub fn new(connection: Connection, dialer: &Dialer) -> Self {
        Self {
            connection,
            last_used: Moment::now(),
            encoder: Encoder::default(),
            is_slotted: dialer.is_cluster(),
            replicas: 0,
            recount_replicas_at: Moment::ZERO,
        }
    }

    /// Gives each job its outcome. An error means that the connection is of no more use.
    pub async fn run(&mut self, jobs: &mut [Job], dialer: &Dialer) -> Result<()> {
        let mut calls = self.plan(jobs);
        while !calls.is_empty() {
            for call in &calls {
                if jobs[call.jobs.start].is_asking {
                    self.connection.queue(&cmd("ASKING"));
                }
                let requests = jobs[call.jobs.clone()].iter().map(|job| &job.request);
                self.connection.queue(self.encoder.encode(requests, call.with_source, dialer));
            }
            self.connection.flush().await?;
            for call in std::mem::take(&mut calls) {
                if jobs[call.jobs.start].is_asking {
                    self.connection.receive().await?;
                }
                match self.connection.receive().await? {
                    Value::ServerError(error)
                        if error.code() == "NOSCRIPT" && !call.with_source =>
                    {
                        calls.push(Call { with_source: true, ..call });
                    }
                    // One key can have the whole call refused, so each gets its own.
                    Value::ServerError(error) if call.jobs.len() > 1 => {
                        self.is_slotted |= error.code() == "CROSSSLOT";
                        let alone = |job| Call { jobs: job..job + 1, with_source: false };
                        calls.extend(call.jobs.map(alone));
                    }
                    error @ Value::ServerError(_) => jobs[call.jobs.start].outcome = error,
                    reply => hand_out(reply, &mut jobs[call.jobs])?,
                }
            }
        }
        Ok(())
    }

    fn plan(&self, jobs: &mut [Job]) -> Vec<Call> {
        if self.is_slotted {
            jobs.iter_mut().for_each(|job| job.slot = job.request.key.slot());
        }
        let group = |job: &Job| (job.request.action.script().rank, job.slot, job.is_asking);
        jobs.sort_by_key(group);
        let mut end = 0;
        let runs = jobs.chunk_by(|a, b| group(a) == group(b)).map(|run| {
            end += run.len();
            Call { jobs: end - run.len()..end, with_source: false }
        });
        runs.collect()
    }

    /// Whether a replica has everything written on this connection, or there is no way to ask.
    ///
    /// Having no replica passes too, unless the caller `insists`.
    pub async fn replicate(&mut self, now: Moment, insists: bool, dialer: &Dialer) -> Result<bool> {
        if now >= self.recount_replicas_at {
            self.count_replicas(now, dialer).await?;
        }
        if self.replicas == 0 {
            return Ok(!insists || self.recount_replicas_at == Moment::NEVER);
        }
        let millis = REPLICA_WAIT.as_millis() as u64;
        match self.connection.call(cmd("WAIT").arg(self.replicas).arg(millis)).await? {
            Value::ServerError(error) => {
                let error = refusal(&self.connection.node, &error);
                if error.is_transient() {
                    return Err(error);
                }
                dialer.reporter.mention(Refusal::Wait);
                (self.replicas, self.recount_replicas_at) = (0, Moment::NEVER);
                Ok(true)
            }
            // A replica that has just left may be the new master, so that is no excuse.
            reply => Ok(decode::<u64>(reply)? > 0),
        }
    }

    async fn count_replicas(&mut self, now: Moment, dialer: &Dialer) -> Result<()> {
        match self.connection.call(cmd("INFO").arg("replication")).await? {
            Value::BulkString(info) => {
                let online = String::from_utf8_lossy(&info).matches("state=online").count();
                (self.replicas, self.recount_replicas_at) =
                    (online as u64, now + REPLICA_COUNT_LIFE);
            }
            Value::ServerError(error) if refusal(&self.connection.node, &error).is_transient() => {
                return Err(refusal(&self.connection.node, &error));
            }
            _ => {
                dialer.reporter.mention(Refusal::Info);
                self.recount_replicas_at = Moment::NEVER;
            }
        }
        Ok(())
    }
}

/// Shares out a script's pairs of a job's number and its outcome. The other jobs keep `Nil`.
fn hand_out(reply: Value, jobs: &mut [Job]) -> Result<()> {
    let nonsense = || {
        let fault = "the store's answer to a script makes no sense";
        crate::lock::Error::new(crate::lock::ErrorKind::Refused, fault)
    };
    let Value::Array(pairs) = reply else { return Err(nonsense()) };
    let mut pairs = pairs.into_iter();
    while let Some(number) = pairs.next() {
        let job = decode::<usize>(number)?.checked_sub(1).and_then(|index| jobs.get_mut(index));
        job.ok_or_else(nonsense)?.outcome = pairs.next().ok_or_else(nonsense)?;
    }
    Ok(())
}
