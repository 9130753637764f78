//! Which server has which key.
//!
//! Discovery runs on the client's own thread, so that no stuck caller can hold it up.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::select_ok;
use futures_util::stream::FuturesUnordered;
use redis::{Value, cmd};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::address::{Layout, Node};
use super::connection::{Connection, Dialer, decode};
use super::key::Key;
use crate::lock::{Error, ErrorKind, Result};

/// A master that Sentinel has replaced goes on taking writes, so only asking reveals the change.
const SENTINEL_POLL: Duration = Duration::from_millis(500);
/// How long after the first Sentinel's answer a better informed one may still come in.
const SENTINEL_STRAGGLE: Duration = Duration::from_millis(100);
const CLUSTER_POLL: Duration = Duration::from_secs(10);
const CLUSTER_NODES_ASKED: usize = 3;
const LEAST_PAUSE: Duration = Duration::from_millis(50);

/// The master of each run of slots, by its last slot, in order.
type Masters = Vec<(u16, Node)>;

/// What one Sentinel says. The greatest is the best informed.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Word {
    epoch: u64,
    /// It sees a majority of the Sentinels, so no failover can happen behind its back.
    has_quorum: bool,
    master: Node,
}

#[derive(Default)]
struct View {
    masters: Masters,
    /// Rises whenever the masters change.
    version: u64,
    /// Why the last discovery failed.
    error: Option<Error>,
}

pub struct Topology {
    dialer: Arc<Dialer>,
    view: watch::Sender<View>,
    is_doubted: Notify,
}

fn sole(master: Node) -> Masters {
    vec![(u16::MAX, master)]
}

impl Topology {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        let mut view = View::default();
        if dialer.address.layout == Layout::Standalone {
            view.masters = sole(dialer.address.seeds[0].clone());
        }
        Self { dialer, view: watch::Sender::new(view), is_doubted: Notify::new() }
    }

    /// The master of `key`, if one is known.
    pub fn master_of(&self, key: &Key) -> Option<Node> {
        self.with_master_of(key, Node::clone)
    }

    pub fn with_master_of<R>(&self, key: &Key, work: impl FnOnce(&Node) -> R) -> Option<R> {
        let view = self.view.borrow();
        let slot = if view.masters.len() > 1 { key.slot() } else { 0 };
        // A slot that nobody serves goes to a neighbour, which says so.
        let index = view.masters.partition_point(|(last_slot, _)| *last_slot < slot);
        view.masters.get(index).or(view.masters.last()).map(|(_, master)| work(master))
    }

    pub fn masters(&self) -> Vec<Node> {
        let mut masters: Vec<_> =
            self.view.borrow().masters.iter().map(|it| it.1.clone()).collect();
        masters.sort();
        masters.dedup();
        masters
    }

    pub fn version(&self) -> u64 {
        self.view.borrow().version
    }

    /// Asks for a discovery soon.
    pub fn doubt(&self) {
        self.is_doubted.notify_one();
    }

    /// Waits for a discovery.
    pub async fn discover(&self) -> Result<()> {
        if self.dialer.address.layout == Layout::Standalone {
            return Ok(());
        }
        let mut view = self.view.subscribe();
        self.doubt();
        let _ = view.changed().await;
        view.borrow().error.clone().map_or(Ok(()), Err)
    }

    /// Keeps the view current from its first use on, and calls `on_change` when a master changes.
    pub async fn follow(&self, on_change: impl Fn()) {
        let seeds = &self.dialer.address.seeds;
        let mut sentinels: Vec<_> = seeds.iter().map(|_| None).collect();
        let mut members = Vec::new();
        self.is_doubted.notified().await;
        loop {
            let (found, poll) = match &self.dialer.address.layout {
                Layout::Standalone => return,
                Layout::Sentinel { master } => {
                    let word = self.ask_sentinels(master, &mut sentinels).await;
                    let has_quorum = word.as_ref().is_ok_and(|word| word.has_quorum);
                    self.dialer.may_be_cut_off.store(!has_quorum, Relaxed);
                    (word.map(|word| sole(word.master)), SENTINEL_POLL)
                }
                Layout::Cluster { .. } => (self.ask_cluster(&mut members).await, CLUSTER_POLL),
            };
            let mut has_changed = false;
            self.view.send_modify(|view| match found {
                Ok(masters) => {
                    has_changed = view.masters != masters;
                    let version = view.version + u64::from(has_changed);
                    *view = View { masters, version, error: None };
                }
                Err(error) => view.error = Some(error),
            });
            if has_changed {
                on_change();
            }
            sleep(LEAST_PAUSE).await;
            let _ = timeout(poll, self.is_doubted.notified()).await;
        }
    }

    /// Believes the Sentinel with the newest configuration, since one may be cut off.
    async fn ask_sentinels(&self, name: &str, links: &mut [Option<Connection>]) -> Result<Word> {
        let sentinels = self.dialer.address.seeds.iter().zip(links);
        let mut answers: FuturesUnordered<_> = sentinels
            .map(|(node, link)| self.dialer.in_time(node, self.ask_sentinel(node, link, name)))
            .collect();
        let mut failure = None;
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(mut newest) => {
                    let stragglers = async {
                        while let Some(answer) = answers.next().await {
                            newest = answer.into_iter().fold(newest.clone(), Ord::max);
                        }
                    };
                    let _ = timeout(SENTINEL_STRAGGLE, stragglers).await;
                    return Ok(newest);
                }
                Err(error) => failure = most_telling(failure, error),
            }
        }
        Err(failure.expect("an address has a seed"))
    }

    async fn ask_sentinel(
        &self,
        sentinel: &Node,
        link: &mut Option<Connection>,
        name: &str,
    ) -> Result<Word> {
        // Put back only after a full exchange, so that no late answer is taken for a new one.
        let mut connection = match link.take() {
            Some(connection) => connection,
            None => self.dialer.dial_sentinel(sentinel).await?,
        };
        let mut ask_address = cmd("SENTINEL");
        ask_address.arg("GET-MASTER-ADDR-BY-NAME").arg(name);
        let Some((host, port)) = connection.query::<Option<(String, u16)>>(&ask_address).await?
        else {
            let fault = format_args!("the Sentinel {sentinel} knows no master called {name:?}");
            return Err(Error::new(ErrorKind::InvalidSetting, fault));
        };
        let details = connection.call(cmd("SENTINEL").arg("MASTER").arg(name)).await?;
        let details: HashMap<String, String> = decode(details).unwrap_or_default();
        let epoch = details.get("config-epoch").and_then(|epoch| epoch.parse().ok());
        let quorum = connection.call(cmd("SENTINEL").arg("CKQUORUM").arg(name)).await?;
        let has_quorum = !matches!(quorum, Value::ServerError(error) if error.code() == "NOQUORUM");
        *link = Some(connection);
        Ok(Word { epoch: epoch.unwrap_or(0), has_quorum, master: Node { host: host.into(), port } })
    }

    /// Asks the seeds and the `members` last heard of, a few at a time.
    async fn ask_cluster(&self, members: &mut Vec<Node>) -> Result<Masters> {
        let mut nodes = [&self.dialer.address.seeds[..], members].concat();
        nodes.sort();
        nodes.dedup();
        fastrand::shuffle(&mut nodes);
        let mut failure = None;
        for few in nodes.chunks(CLUSTER_NODES_ASKED) {
            let ask = |node| Box::pin(self.dialer.in_time(node, self.ask_member(node)));
            match select_ok(few.iter().map(ask)).await {
                Ok(((masters, all), _)) => {
                    *members = all;
                    return Ok(masters);
                }
                Err(error) => failure = most_telling(failure, error),
            }
        }
        Err(failure.expect("an address has a seed"))
    }

    async fn ask_member(&self, asked: &Node) -> Result<(Masters, Vec<Node>)> {
        let mut connection = self.dialer.dial(asked).await?;
        let ranges: Vec<Value> = connection.query(cmd("CLUSTER").arg("SLOTS")).await?;
        let (mut masters, mut members) = (Masters::new(), Vec::new());
        for range in ranges {
            let Value::Array(range) = range else { continue };
            let [_, Value::Int(last_slot), servers @ ..] = &range[..] else { continue };
            let mut servers = servers.iter().filter_map(|server| member(server, asked)).peekable();
            masters.extend(servers.peek().map(|master| (*last_slot as u16, master.clone())));
            members.extend(servers);
        }
        if masters.is_empty() {
            return Err(super::connection::unreachable(asked, "its cluster serves no slots"));
        }
        masters.sort();
        Ok((masters, members))
    }
}

/// A wrong password at one server says more than the silence of another.
fn most_telling(earlier: Option<Error>, later: Error) -> Option<Error> {
    earlier.filter(|earlier| !earlier.is_transient()).or(Some(later))
}

fn member(server: &Value, asked: &Node) -> Option<Node> {
    let [host, Value::Int(port), ..] = server.as_sequence()? else { return None };
    let host: Option<String> = decode(host.clone()).ok()?;
    Some(beside(asked, &host.unwrap_or_default(), u16::try_from(*port).ok()?))
}

/// A cluster node leaves out a host that is the same as its own.
fn beside(asked: &Node, host: &str, port: u16) -> Node {
    Node { host: if host.is_empty() { Arc::clone(&asked.host) } else { host.into() }, port }
}

/// Where the details of a `MOVED` or `ASK` error from `asked` point.
pub fn redirection(details: &str, asked: &Node) -> Option<Node> {
    let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
    Some(beside(asked, host, port.parse().ok()?))
}
