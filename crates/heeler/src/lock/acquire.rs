//! Taking a lock: one try, the wait between tries, and re-entry.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use humantime::format_duration;

use super::clock::Moment;
use super::exit::Exit;
use super::hold::{Entry, trouble};
use super::report::Reporter;
use super::rooms::Seat;
use super::store::{Claim, Grant, Stored};
use super::{Error, ErrorKind, Guard, Hold, Lock, Loss, Result};

/// The pause between tries while the store is down.
const OUTAGE_RETRY: Duration = Duration::from_millis(200);
/// The pause between looks at a lock that is being left alone.
const EMBARGO_LOOK: Duration = Duration::from_millis(100);

enum Attempt {
    Taken(Guard),
    /// Another try is due after this long, even if no release is announced.
    Busy(Duration),
}

impl Lock {
    /// Takes the lock, waiting for as long as [`wait`](Self::wait) allows.
    ///
    /// A store that is down at the first try is an error at once. One that goes down during the
    /// wait is an error once it has been down for a lease, or when the wait runs out.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is safe: a lock that the store grants too late is released.
    pub async fn acquire(&self) -> Result<Guard> {
        self.acquire_within(self.wait).await?.ok_or_else(|| {
            let waited = format_duration(self.wait.unwrap_or_default());
            let fault = format_args!("lock {:?} is busy (waited {waited})", self.name());
            Error::new(ErrorKind::Busy, fault)
        })
    }

    /// Takes the lock if it is free now. It ignores [`wait`](Self::wait).
    pub async fn try_acquire(&self) -> Result<Option<Guard>> {
        self.acquire_within(Some(Duration::ZERO)).await
    }

    async fn acquire_within(&self, wait: Option<Duration>) -> Result<Option<Guard>> {
        self.validate()?;
        let limit = wait.map_or(Moment::NEVER, |wait| Moment::now() + wait);
        let outcome = match (&self.cancel, &self.owner) {
            (None, None) => self.compete(limit).await,
            // Boxed, as is waiting, so that the future of a plain acquisition stays small.
            _ => Box::pin(self.enter_unless_cancelled(limit)).await,
        };
        outcome.map_err(|error| error.context(format_args!("cannot take lock {:?}", self.name())))
    }

    async fn enter_unless_cancelled(&self, limit: Moment) -> Result<Option<Guard>> {
        let cancelled = async {
            match &self.cancel {
                Some(cancel) => cancel.cancelled().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = cancelled => {}
            outcome = self.enter(limit) => return outcome,
        }
        // The caller may be about to exit, so a try that was under way is taken back first.
        self.locks.0.departures.settle(&self.key).await?;
        Err(Error::new(ErrorKind::Cancelled, "the wait was cancelled"))
    }

    /// Competes for the lock, and re-enters it if the owner has it or gets it meanwhile.
    async fn enter(&self, limit: Moment) -> Result<Option<Guard>> {
        loop {
            let holding = async {
                match &self.owner {
                    Some(owner) => owner.until_holding(&self.locks, &self.key).await,
                    None => std::future::pending().await,
                }
            };
            let hold = tokio::select! {
                biased;
                hold = holding => hold,
                outcome = self.compete(limit) => return outcome,
            };
            if let Some(guard) = self.reenter(hold).await? {
                return Ok(Some(guard));
            }
        }
    }

    async fn compete(&self, limit: Moment) -> Result<Option<Guard>> {
        let client = &self.locks.0;
        client.departures.settle(&self.key).await?;
        // Waiting out a failover takes knowledge of the server, which only a try gives.
        let must_queue = !self.waits_out_failover && client.rooms.has_queue(&self.key);
        let mut first_try = None;
        if !must_queue && client.embargoes.end(&self.key).is_none() {
            match self.attempt(false).await? {
                Attempt::Taken(guard) => return Ok(Some(guard)),
                Attempt::Busy(_) if Moment::now() >= limit => return Ok(None),
                Attempt::Busy(retry) => first_try = Some(retry),
            }
        }
        Box::pin(self.stand_by(limit, first_try)).await
    }

    /// Waits and tries by turns. It always ends on an answer from the store, or on its absence.
    async fn stand_by(&self, limit: Moment, mut retry: Option<Duration>) -> Result<Option<Guard>> {
        let client = &self.locks.0;
        super::store::runtime()?;
        let _waiting = Waiting::count(&client.reporter);
        let mut seat: Option<Seat> = None;
        let mut has_had_answer = retry.is_some();
        let mut outage_began = None;
        loop {
            if let Some(end) = client.embargoes.end(&self.key) {
                (seat, retry) = (None, None);
                tokio::time::sleep((end.min(limit) - Moment::now()).min(EMBARGO_LOOK)).await;
                let stored = client.store.inspect(&self.key).await;
                // A rival has used its head start, and may want to yield in its turn.
                if let Ok(Stored::Lock(_)) = stored {
                    client.embargoes.give_head_start(&self.key, Duration::ZERO);
                }
                if limit < end && Moment::now() >= limit {
                    return stored.map(|_| None);
                }
                continue;
            }
            if Moment::now() < limit {
                let seat =
                    seat.get_or_insert_with(|| client.rooms.seat(&self.key, retry.is_none()));
                seat.wait_for_chance(retry, limit).await;
                if client.embargoes.end(&self.key).is_some() {
                    continue;
                }
            }
            match self.attempt(true).await {
                Ok(Attempt::Taken(guard)) => {
                    if let Some(seat) = seat {
                        seat.leave_with_lock(self.lease_time());
                    }
                    return Ok(Some(guard));
                }
                Ok(Attempt::Busy(_)) if Moment::now() >= limit => return Ok(None),
                Ok(Attempt::Busy(after)) => {
                    (retry, has_had_answer, outage_began) = (Some(after), true, None);
                }
                Err(error) => {
                    let now = Moment::now();
                    let outage = now - *outage_began.get_or_insert(now);
                    let rides_out = has_had_answer && outage < self.lease && now < limit;
                    if !(error.is_transient() && rides_out) {
                        return Err(error);
                    }
                    retry = Some(OUTAGE_RETRY);
                }
            }
        }
    }

    async fn attempt(&self, has_waited: bool) -> Result<Attempt> {
        let client = &self.locks.0;
        let (claim, length) = (client.store.new_claim(&self.key), self.lease_time());
        // From here the store may hold the claim whatever we hear, so every way out takes it back.
        let mut undo = Exit::of_claim(&self.locks, &self.key, claim);
        let reply = match client.store.acquire(&self.key, claim, length, self.is_fenced).await {
            Ok(reply) => reply,
            Err(error) => {
                match error.kind() {
                    ErrorKind::NotReplicated => drop(Box::pin(undo.run()).await),
                    ErrorKind::Unreachable => undo.leave_to_background(),
                    _ => undo.dismiss(),
                }
                return Err(error);
            }
        };
        let token = match reply.grant {
            Grant::Taken { token } => token,
            Grant::Busy { expires_in } => {
                undo.dismiss();
                if self.waits_out_failover {
                    client.embargoes.saw_busy(&self.key, reply.server, self.lease, expires_in);
                }
                return Ok(Attempt::Busy(expires_in.unwrap_or(self.lease)));
            }
        };
        if self.waits_out_failover {
            let has_others = client.rooms.waiters(&self.key) > usize::from(has_waited);
            if !client.embargoes.saw_free(&self.key, reply.server, has_others) {
                let _ = Box::pin(undo.run()).await;
                return Ok(Attempt::Busy(Duration::ZERO));
            }
        }

        let reporter = Arc::clone(&client.reporter);
        let hold = Hold::new(self.key.clone(), self.entry(claim), &reply, length, reporter);
        let now = Moment::now();
        if hold.0.state.lock().lease.status(now).is_err() {
            let fault = "the store's answer took longer than the lease";
            return Err(Error::new(ErrorKind::Unreachable, fault));
        }
        undo.dismiss();
        if let Some(token) = token {
            hold.0.token.get_or_init(|| token);
        }
        client.reporter.acquired(&self.key, has_waited);
        client.keeper.refile(&hold, now);
        if let Some(owner) = &self.owner {
            owner.remember(&self.locks, &hold);
        }
        Ok(Attempt::Taken(Guard::new(self, hold, claim)))
    }

    /// Gives `None` if the hold turns out to have ended.
    async fn reenter(&self, hold: Hold) -> Result<Option<Guard>> {
        let client = &self.locks.0;
        let (entry, claim) = (client.store.new_claim(&self.key), hold.0.claim);
        let entered = hold.update(|state, _| {
            (!state.lease.has_ended()).then(|| {
                state.entries.push(self.entry(entry));
                // Re-entering is no beat, so it must not keep a stalled holder's lock alive.
                let is_sound = trouble(&state.entries).is_none();
                (state.entries.len(), if is_sound { self.lease_time() } else { Duration::ZERO })
            })
        });
        let Some((count, extension)) = entered else { return Ok(None) };
        let guard = Guard::new(self, hold.clone(), entry);

        // An inner token would be larger, and a fenced store would then turn the outer one away.
        let lacks_token = || self.is_fenced && hold.token().is_none();
        if lacks_token()
            && let Some(token) = client.store.fence(&self.key, claim).await?
        {
            hold.0.token.get_or_init(|| token);
        }
        let sent = client.store.recount(&self.key, claim, count, extension).await?;
        hold.update(|state, _| match sent.filter(|_| !lacks_token()) {
            Some(sent) => state.lease.handle_extended(sent, extension, state.terms()),
            None => state.lease.end(Loss::Removed),
        });
        client.keeper.refile(&hold, Moment::now());
        Ok(hold.check().is_ok().then_some(guard))
    }

    fn entry(&self, claim: Claim) -> Entry {
        let (is_renewed, progress) = (self.expire_after.is_none(), self.progress.clone());
        Entry { claim, lease: self.lease, is_renewed, progress }
    }
}

/// Counts a caller as waiting until it is dropped.
struct Waiting<'a>(&'a Reporter);

impl<'a> Waiting<'a> {
    fn count(reporter: &'a Reporter) -> Self {
        reporter.waiting.fetch_add(1, Relaxed);
        Self(reporter)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
    }
}
