//! Hears releases, on one connection to each master however many names are waited for.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use redis::{Value, cmd};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use super::Store;
use super::address::Node;
use super::connection::{Connection, silence, unreachable};
use super::key::Key;
use crate::lock::Result;
use crate::lock::report::Refusal;

/// How often dropped bells are unsubscribed, and the pause before connecting again.
const TICK: Duration = Duration::from_millis(250);
/// A connection that has been silent for this long is pinged.
const QUIET: Duration = Duration::from_secs(2);
const IDLE_LIFE: Duration = Duration::from_secs(30);

/// Rings when a lock may have become free: on a release, and whenever one may have been missed.
pub struct Bell {
    key: Key,
    rung: Notify,
    is_connected: AtomicBool,
}

impl Bell {
    pub fn new(key: Key) -> Self {
        Self { key, rung: Notify::new(), is_connected: AtomicBool::new(false) }
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    /// A ring with nobody waiting is kept for the next to wait.
    pub fn ring(&self) {
        self.rung.notify_one();
    }

    pub async fn rung(&self) {
        self.rung.notified().await;
    }

    /// Discards a kept ring.
    pub fn silence(&self) {
        self.rung.notified().now_or_never();
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected.load(SeqCst)
    }

    fn set_connected(&self, is_connected: bool) {
        if self.is_connected.swap(is_connected, SeqCst) != is_connected || is_connected {
            self.ring();
        }
    }
}

pub struct Listener(UnboundedSender<Weak<Bell>>);

impl Listener {
    pub fn start(store: &Arc<Store>, background: &Handle) -> Self {
        let (sender, bells) = unbounded_channel();
        background.spawn(distribute(Arc::clone(store), bells, sender.clone()));
        Self(sender)
    }

    /// Keeps `bell` subscribed until it is dropped.
    pub fn connect(&self, bell: &Arc<Bell>) {
        let _ = self.0.send(Arc::downgrade(bell));
    }
}

/// Sends each bell to the post at its key's master. A post that ends sends its bells back.
async fn distribute(
    store: Arc<Store>,
    mut bells: UnboundedReceiver<Weak<Bell>>,
    back: UnboundedSender<Weak<Bell>>,
) {
    let mut posts: HashMap<Node, UnboundedSender<Weak<Bell>>> = HashMap::new();
    while let Some(bell) = bells.recv().await {
        let Some(key) = bell.upgrade().map(|bell| bell.key.clone()) else { continue };
        let Some(node) = store.topology.master_of(&key) else { continue };
        posts.retain(|_, post| !post.is_closed());
        let post = posts.entry(node.clone()).or_insert_with(|| {
            let (sender, inbox) = unbounded_channel();
            let post = Post { store: Arc::clone(&store), node, inbox, bells: HashMap::new() };
            tokio::spawn(post.run(back.clone()));
            sender
        });
        let _ = post.send(bell);
    }
}

/// The subscriptions at one master.
struct Post {
    store: Arc<Store>,
    node: Node,
    inbox: UnboundedReceiver<Weak<Bell>>,
    /// By channel.
    bells: HashMap<Vec<u8>, Weak<Bell>>,
}

impl Post {
    async fn run(mut self, back: UnboundedSender<Weak<Bell>>) {
        if self.listen().await.is_err() {
            self.store.topology.doubt();
            self.bells.values().filter_map(Weak::upgrade).for_each(|it| it.set_connected(false));
            sleep(TICK).await;
        }
        self.inbox.close();
        let unread = std::iter::from_fn(|| self.inbox.try_recv().ok());
        unread.chain(self.bells.into_values()).for_each(|bell| drop(back.send(bell)));
    }

    async fn listen(&mut self) -> Result<()> {
        let dialer = Arc::clone(&self.store.dialer);
        let mut connection = dialer.in_time(&self.node, dialer.dial(&self.node)).await?;
        self.converse(&mut connection).await.inspect_err(|_| dialer.note_break())
    }

    async fn converse(&mut self, connection: &mut Connection) -> Result<()> {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut last_heard, mut last_needed) = (Instant::now(), Instant::now());
        let (mut pinged, mut masters) = (None::<Instant>, self.store.topology.version());
        let mut arrivals = Vec::new();
        loop {
            tokio::select! {
                reply = connection.receive() => {
                    (last_heard, pinged) = (Instant::now(), None);
                    self.hear(reply?)?;
                    continue;
                }
                _ = self.inbox.recv_many(&mut arrivals, 1024) => {
                    arrivals.drain(..).for_each(|bell| self.subscribe(bell, connection));
                }
                now = ticks.tick() => {
                    self.unsubscribe_dropped(connection);
                    if std::mem::replace(&mut masters, self.store.topology.version()) != masters {
                        self.check_master()?;
                    }
                    if !self.bells.is_empty() {
                        last_needed = now;
                    } else if now - last_needed > IDLE_LIFE {
                        return Ok(());
                    }
                    if pinged.is_some_and(|at| now - at > self.store.dialer.timeout) {
                        return Err(silence(&self.node, self.store.dialer.timeout));
                    } else if pinged.is_none() && now - last_heard > QUIET {
                        pinged = Some(now);
                        connection.queue(&cmd("PING"));
                    }
                }
            }
            self.store.dialer.in_time(&self.node, connection.flush()).await?;
        }
    }

    /// In a cluster, Redisson announces on a classic or a sharded channel by version and setting.
    fn subscribe(&mut self, bell: Weak<Bell>, connection: &mut Connection) {
        let Some(channel) = bell.upgrade().map(|it| it.key.channel().to_string()) else { return };
        connection.queue(cmd("SUBSCRIBE").arg(&channel));
        if self.store.dialer.is_cluster() {
            connection.queue(cmd("SSUBSCRIBE").arg(&channel));
        }
        self.bells.insert(channel.into(), bell);
    }

    fn unsubscribe_dropped(&mut self, connection: &mut Connection) {
        for (channel, _) in self.bells.extract_if(|_, bell| bell.strong_count() == 0) {
            connection.queue(cmd("UNSUBSCRIBE").arg(&channel));
            if self.store.dialer.is_cluster() {
                connection.queue(cmd("SUNSUBSCRIBE").arg(&channel));
            }
        }
    }

    fn check_master(&self) -> Result<()> {
        let mut bells = self.bells.values().filter_map(Weak::upgrade);
        match bells.all(|it| self.store.topology.master_of(&it.key).as_ref() == Some(&self.node)) {
            true => Ok(()),
            false => Err(self.moved()),
        }
    }

    fn moved(&self) -> crate::lock::Error {
        unreachable(&self.node, "a channel has moved")
    }

    fn hear(&self, reply: Value) -> Result<()> {
        match reply {
            Value::ServerError(error) => match error.code() {
                "NOPERM" => self.store.dialer.reporter.mention(Refusal::Channels),
                // A server without sharded channels does not know their commands.
                "ERR" => {}
                _ => return Err(self.moved()),
            },
            Value::Array(parts) => {
                let [Value::BulkString(kind), Value::BulkString(channel), ..] = &parts[..] else {
                    return Ok(());
                };
                let Some(bell) = self.bells.get(channel).and_then(Weak::upgrade) else {
                    return Ok(());
                };
                match &kind[..] {
                    b"subscribe" | b"ssubscribe" => bell.set_connected(true),
                    b"message" | b"smessage" => bell.ring(),
                    // Unasked, this is how a server says that the slot has left it.
                    b"sunsubscribe" if bell.is_connected() => return Err(self.moved()),
                    _ => {}
                }
            }
            _ => {}
        }
        Ok(())
    }
}
