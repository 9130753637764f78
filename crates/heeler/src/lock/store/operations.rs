//! The store's operations, with their outcomes as types.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::join_all;
use redis::{Value, cmd};

use super::Store;
use super::claim::Claim;
use super::connection::{ServerId, decode};
use super::key::Key;
use super::lane::Answer;
use super::request::{Action, Holder};
use crate::lock::clock::Moment;
use crate::lock::report::Refusal;
use crate::lock::{ErrorKind, Mark, Result, Status};

/// A short lease must not time out the other renewals in its batch.
const LEAST_RENEWAL_TIMEOUT: Duration = Duration::from_millis(500);
const SCAN_STEP: usize = 500;
/// The largest whole number that a script handles exactly.
const MAX_MILLIS: u128 = 1 << 53;

pub struct Acquisition {
    pub grant: Grant,
    pub sent: Moment,
    pub server: ServerId,
}

pub enum Grant {
    Taken { token: Option<u64> },
    Busy { expires_in: Option<Duration> },
}

pub struct Release {
    pub was_held: bool,
    pub was_resent: bool,
    pub server: ServerId,
    /// How many clients heard the announcement.
    pub listeners: u64,
    pub sent: Moment,
}

/// What is under a lock's key.
pub enum Stored {
    Nothing,
    /// A hash of one field with a count.
    Lock(Status),
    Other,
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().min(MAX_MILLIS) as u64
}

/// A key without an expiry has a negative time to live.
fn time_to_live(millis: i64) -> Option<Duration> {
    millis.try_into().ok().map(Duration::from_millis)
}

/// When the request was sent, if the store had the hold.
fn confirmation(answer: Result<(Answer, bool)>) -> Result<Option<Moment>> {
    match answer {
        Ok((answer, _)) => Ok((answer.outcome == Value::Nil).then_some(answer.sent)),
        Err(error) if error.kind() == ErrorKind::WrongType => Ok(None),
        Err(error) => Err(error),
    }
}

impl Store {
    fn ask(&self, key: &Key, action: Action) -> impl Future<Output = Result<(Answer, bool)>> {
        self.send(key, action, self.dialer.timeout)
    }

    pub async fn acquire(
        &self,
        key: &Key,
        claim: Claim,
        length: Duration,
        is_fenced: bool,
    ) -> Result<Acquisition> {
        let millis = millis(length);
        let action = match is_fenced {
            true => Action::Fence { claim, millis },
            false => Action::Acquire { claim, millis },
        };
        let (Answer { outcome, sent, server }, _) = self.ask(key, action).await?;
        let grant = match outcome {
            Value::Int(left) => Grant::Busy { expires_in: time_to_live(left) },
            token => Grant::Taken { token: decode(token)? },
        };
        Ok(Acquisition { grant, sent, server })
    }

    /// A token for a hold that has none, if the store has the hold.
    pub async fn fence(&self, key: &Key, claim: Claim) -> Result<Option<u64>> {
        match self.ask(key, Action::Fence { claim, millis: 0 }).await?.0.outcome {
            Value::Int(_) => Ok(None),
            token => decode(token),
        }
    }

    /// Gives when the request was sent, if the store had the hold.
    pub async fn renew(
        &self,
        key: &Key,
        claim: Claim,
        extension: Duration,
        period: Duration,
    ) -> Result<Option<Moment>> {
        let action = Action::Renew { claim, millis: millis(extension) };
        // A silent connection is given up in time to try another before the lease ends.
        let timeout = period.max(LEAST_RENEWAL_TIMEOUT).min(self.dialer.timeout);
        confirmation(self.send(key, action, timeout).await)
    }

    /// A renewal that also writes the hold count.
    pub async fn recount(
        &self,
        key: &Key,
        claim: Claim,
        count: usize,
        extension: Duration,
    ) -> Result<Option<Moment>> {
        confirmation(
            self.ask(key, Action::Recount { claim, millis: millis(extension), count }).await,
        )
    }

    pub async fn release(&self, key: &Key, owner: Holder, announces: bool) -> Result<Release> {
        let (Answer { outcome, sent, server }, was_resent) =
            self.ask(key, Action::Release { owner, announces }).await?;
        let code: Option<i64> = decode(outcome)?;
        if code == Some(-1) {
            self.dialer.reporter.mention(Refusal::Channels);
        }
        let listeners = code.and_then(|code| code.try_into().ok()).unwrap_or(0);
        Ok(Release { was_held: code != Some(0), was_resent, server, listeners, sent })
    }

    pub async fn inspect(&self, key: &Key) -> Result<Stored> {
        let outcome = match self.ask(key, Action::Inspect).await {
            Ok((Answer { outcome: Value::Nil, .. }, _)) => return Ok(Stored::Nothing),
            Ok((answer, _)) => answer.outcome,
            Err(error) if error.kind() == ErrorKind::WrongType => return Ok(Stored::Other),
            Err(error) => return Err(error),
        };
        Ok(match decode(outcome) {
            Ok((owner, hold_count @ 1.., left)) => {
                let (name, remaining) = (key.name().to_owned(), time_to_live(left));
                Stored::Lock(Status { name, owner, hold_count, remaining })
            }
            _ => Stored::Other,
        })
    }

    /// Calls `found` with every key under `prefix` that has the shape of a lock, maybe twice.
    pub async fn scan(&self, prefix: &str, mut found: impl FnMut(Status)) -> Result<()> {
        super::runtime()?;
        self.topology.discover().await?;
        let pattern: String = prefix.chars().flat_map(|it| ['\\', it]).chain(['*']).collect();
        for node in self.topology.masters() {
            let mut connection = self.dialer.in_time(&node, self.dialer.dial(&node)).await?;
            let mut cursor = 0_u64;
            loop {
                let mut scan = cmd("SCAN");
                scan.arg(cursor).arg(("MATCH", &pattern, "COUNT", SCAN_STEP, "TYPE", "hash"));
                let texts: Vec<Vec<u8>>;
                (cursor, texts) = self.dialer.in_time(&node, connection.query(&scan)).await?;
                let names =
                    texts.iter().filter_map(|it| str::from_utf8(it).ok()?.strip_prefix(prefix));
                let keys: Vec<_> = names.map(|name| Key::new(prefix, name)).collect();
                for stored in join_all(keys.iter().map(|key| self.inspect(key))).await {
                    match stored {
                        Ok(Stored::Lock(status)) => found(status),
                        // A scan also shows the keys that the user may not read.
                        Err(error) if !is_about_a_key(&error) => return Err(error),
                        _ => {}
                    }
                }
                if cursor == 0 {
                    break;
                }
            }
        }
        Ok(())
    }

    pub async fn read_mark(&self, key: &Key) -> Result<Mark> {
        let (answer, _) = self.ask(key, Action::Mark { ends_millis: None }).await?;
        let (seconds, micros, ends): (u32, u32, Option<u64>) = decode(answer.outcome)?;
        let now =
            UNIX_EPOCH + Duration::from_micros(u64::from(seconds) * 1_000_000 + u64::from(micros));
        let ends = ends.and_then(|ends| UNIX_EPOCH.checked_add(Duration::from_millis(ends)));
        Ok(Mark { now, ends: ends.filter(|ends| *ends > now) })
    }

    pub async fn write_mark(&self, key: &Key, ends: SystemTime) -> Result<()> {
        let ends_millis = Some(millis(ends.duration_since(UNIX_EPOCH).unwrap_or_default()));
        self.ask(key, Action::Mark { ends_millis }).await.map(drop)
    }
}

fn is_about_a_key(error: &crate::lock::Error) -> bool {
    error.kind() == ErrorKind::Denied && error.to_string().contains(" key")
}
