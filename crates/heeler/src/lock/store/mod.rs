//! The Redis protocol under the lock: routing, batching, resending and subscriptions.

mod address;
mod claim;
mod connection;
mod key;
mod lane;
mod listener;
mod operations;
mod request;
mod session;
mod tls;
mod topology;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::select_ok;
use redis::Value;
use tokio::runtime::Handle;

pub(super) use address::Address;
pub(super) use claim::Claim;
pub(super) use connection::ServerId;
pub(super) use key::Key;
pub(super) use listener::{Bell, Listener};
pub(super) use operations::{Acquisition, Grant, Stored};
pub(super) use request::Holder;

use self::address::{Layout, Node};
use self::claim::Claims;
use self::connection::{Dialer, refusal};
use self::lane::{Answer, Lane};
use self::request::{Action, Request};
use self::topology::{Topology, redirection};
use super::clock::Moment;
use super::report::Reporter;
use super::{Error, ErrorKind, Result};
use crate::watch::lock as locked;

const MAX_KEY_BYTES: usize = 4096;
/// Tries without a pause: enough to get past a lane's stale connections, or a slot on the move.
const PROMPT_TRIES: u32 = 6;
/// The pause between later tries, while Sentinel or the cluster finds a new master.
const FAILOVER_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Store {
    dialer: Arc<Dialer>,
    topology: Topology,
    lanes: Mutex<Vec<Arc<Lane>>>,
    claims: Claims,
}

/// The runtime that the caller is on.
pub(super) fn runtime() -> Result<Handle> {
    Handle::try_current().map_err(|_| {
        let fault = "an async lock needs a Tokio runtime: use lock::blocking without one";
        Error::new(ErrorKind::InvalidSetting, fault)
    })
}

impl Store {
    pub fn new(address: Address, timeout: Duration, reporter: Arc<Reporter>) -> Result<Self> {
        let dialer = Arc::new(Dialer::new(address, timeout, reporter)?);
        let topology = Topology::new(Arc::clone(&dialer));
        Ok(Self { dialer, topology, lanes: Mutex::default(), claims: Claims::default() })
    }

    /// Runs for as long as the client lives, and calls `on_change` when a master changes.
    pub async fn follow_topology(self: Arc<Self>, on_change: impl Fn()) {
        self.topology.follow(on_change).await;
    }

    /// Checks that a master answers and accepts the password.
    pub async fn greet(&self) -> Result<()> {
        runtime()?;
        let greeted = async {
            self.topology.discover().await?;
            let masters = self.topology.masters();
            let dial = |node| Box::pin(self.dialer.in_time(node, self.dialer.dial(node)));
            select_ok(masters.iter().map(dial)).await.map(drop)
        };
        greeted.await.map_err(|error| error.context("cannot connect to the store"))
    }

    pub fn check_name(&self, key: &Key) -> Result<()> {
        let fault = if key.name().is_empty() {
            "a lock's name must not be empty".to_owned()
        } else if key.text().len() > MAX_KEY_BYTES {
            format!("a lock's name must be at most {MAX_KEY_BYTES} bytes, with its prefix")
        } else if self.dialer.is_cluster() && !key.shares_slot_with_companions() {
            let text = key.text();
            format!("Redis Cluster cannot place {text:?}: braces must enclose a tag, as in {{a}}b")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidName, fault))
    }

    pub fn new_claim(&self, key: &Key) -> Claim {
        self.claims.next(key)
    }

    pub fn owner_text(&self, claim: Claim) -> String {
        request::owner_text(&self.dialer.client_id, claim)
    }

    /// Sends a request until it is answered, starting no try after `timeout`.
    ///
    /// Also gives whether an earlier try may have run.
    async fn send(&self, key: &Key, action: Action, timeout: Duration) -> Result<(Answer, bool)> {
        let gives_up_at = Moment::now() + timeout;
        let (mut redirect, mut was_resent) = (None::<(Node, bool)>, false);
        let mut tries = 0;
        loop {
            tries += 1;
            let (lane, is_asking) = match redirect.take() {
                Some((node, is_asking)) => (self.lane(&node)?, is_asking),
                None => (self.lane_of(key).await?, false),
            };
            let (node, request) =
                (&lane.node, Request { key: key.clone(), action: action.clone() });
            let error = match lane.send(request, is_asking, timeout).await {
                Ok(Answer { outcome: Value::ServerError(error), .. }) => match error.code() {
                    code @ ("MOVED" | "ASK") if self.dialer.is_cluster() => {
                        let target = redirection(error.details().unwrap_or_default(), node);
                        redirect = target.map(|target| (target, code == "ASK"));
                        connection::unreachable(node, "it keeps redirecting the request")
                    }
                    _ => refusal(node, &error),
                },
                Ok(answer) => return Ok((answer, was_resent)),
                Err(error) => {
                    was_resent = true;
                    error
                }
            };
            if error.is_transient() {
                self.topology.doubt();
            }
            let is_prompt = tries < PROMPT_TRIES;
            let may_recover = is_prompt || self.dialer.address.layout != Layout::Standalone;
            if error.kind() != ErrorKind::Unreachable || !may_recover || Moment::now() > gives_up_at
            {
                return Err(error);
            }
            if !is_prompt {
                Box::pin(tokio::time::sleep(FAILOVER_PAUSE)).await;
            }
        }
    }

    async fn lane_of(&self, key: &Key) -> Result<Arc<Lane>> {
        loop {
            match self.topology.with_master_of(key, |master| self.lane(master)) {
                Some(lane) => return lane,
                None => Box::pin(self.topology.discover()).await?,
            }
        }
    }

    fn lane(&self, node: &Node) -> Result<Arc<Lane>> {
        let runtime = runtime()?;
        let mut lanes = locked(&self.lanes);
        if let Some(lane) = lanes.iter().find(|it| it.runtime == runtime.id() && it.node == *node) {
            return Ok(Arc::clone(lane));
        }
        lanes.retain(|lane| Arc::strong_count(lane) > 1);
        let lane = Arc::new(Lane::new(&runtime, node.clone(), Arc::clone(&self.dialer)));
        lanes.push(Arc::clone(&lane));
        Ok(lane)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        locked(&self.lanes).iter().for_each(|lane| lane.close());
    }
}
