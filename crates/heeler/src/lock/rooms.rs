//! Where a client's callers wait for a name.
//!
//! They queue in order, and only the first talks to the store. A release with a caller waiting here
//! is not announced, which spares every other process a vain try. Such a streak is short, and at
//! its end the client stands back so that another process gets its turn.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::clock::Moment;
use super::store::{Bell, Holder, Key, Listener, Store};
use crate::watch::lock as locked;

const STREAK_TURNS: u32 = 16;
const STREAK_TIME: Duration = Duration::from_millis(5);
/// How long a rival needs to act on an announcement, besides the network.
const RIVAL_REACTION: Duration = Duration::from_micros(500);
/// The pause between tries for as long as releases cannot be heard.
const DEAF_RETRY: Duration = Duration::from_millis(500);
/// The longest pause between tries. A key that is deleted or evicted is not announced.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Callers further back try this often, in case the first is on a runtime that is stuck.
const QUEUED_RETRY: Duration = Duration::from_secs(5);
/// An empty room keeps its subscription for this long, and at most twice as long.
const LINGER: Duration = Duration::from_millis(250);

pub(super) struct Rooms {
    by_key: Mutex<HashMap<Key, Room>>,
    opened: Notify,
    listener: Listener,
    store: Arc<Store>,
    background: Handle,
}

struct Room {
    bell: Arc<Bell>,
    front: Arc<Semaphore>,
    waiters: usize,
    is_listening: bool,
    was_used: bool,
    /// When to try even if the bell stays silent.
    next_try: Moment,
    stands_back_until: Moment,
    /// When this client began to take turns in a row, and how many it has had.
    streak: Option<(Moment, u32)>,
    /// The last release was not announced, so it must be if no caller here takes the lock.
    owes_announcement: bool,
}

/// Who is meant to have the lock after a release.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Handover {
    /// The next caller in this client.
    Local,
    /// Whoever is first.
    Open,
    /// Another process, if one waits.
    Away,
}

impl Rooms {
    pub fn start(store: &Arc<Store>, background: &Handle) -> Arc<Self> {
        let rooms = Arc::new(Self {
            by_key: Mutex::default(),
            opened: Notify::new(),
            listener: Listener::start(store, background),
            store: Arc::clone(store),
            background: background.clone(),
        });
        background.spawn(Arc::clone(&rooms).close_unused());
        rooms
    }

    async fn close_unused(self: Arc<Self>) {
        loop {
            if locked(&self.by_key).is_empty() {
                self.opened.notified().await;
            }
            sleep(LINGER).await;
            locked(&self.by_key).retain(|_, it| std::mem::take(&mut it.was_used) || it.waiters > 0);
        }
    }

    /// Works on the room of `key`, opening it if need be.
    fn enter<R>(&self, key: &Key, work: impl FnOnce(&mut Room) -> R) -> R {
        let mut rooms = locked(&self.by_key);
        let room = rooms.entry(key.clone()).or_insert_with(|| {
            self.opened.notify_one();
            Room {
                bell: Arc::new(Bell::new(key.clone())),
                front: Arc::new(Semaphore::new(1)),
                waiters: 0,
                is_listening: false,
                was_used: true,
                next_try: Moment::ZERO,
                stands_back_until: Moment::ZERO,
                streak: None,
                owes_announcement: false,
            }
        });
        room.was_used = true;
        work(room)
    }

    fn peek<R: Default>(&self, key: &Key, work: impl FnOnce(&mut Room) -> R) -> R {
        locked(&self.by_key).get_mut(key).map(work).unwrap_or_default()
    }

    pub fn waiters(&self, key: &Key) -> usize {
        self.peek(key, |room| room.waiters)
    }

    /// Whether a newcomer has others to let go first, here or elsewhere.
    pub fn has_queue(&self, key: &Key) -> bool {
        self.peek(key, |room| room.waiters > 0 || room.stands_back_until > Moment::now())
    }

    /// Whether the `listeners` that heard a release include another client.
    pub fn has_rivals(&self, key: &Key, listeners: u64) -> bool {
        listeners > 0 && listeners > self.peek(key, |room| room.bell.is_connected().into())
    }

    /// Joins the queue. `has_not_tried` gets a caller with nobody ahead a try without the bell.
    pub fn seat(self: &Arc<Self>, key: &Key, has_not_tried: bool) -> Seat {
        let (bell, front) = self.enter(key, |room| {
            if room.waiters == 0 && has_not_tried {
                room.next_try = Moment::ZERO;
            }
            room.waiters += 1;
            if !std::mem::replace(&mut room.is_listening, true) {
                self.listener.connect(&room.bell);
            }
            (Arc::clone(&room.bell), Arc::clone(&room.front))
        });
        let turn = maybe_done(Box::pin(async { front.acquire_owned().await.ok() }) as _);
        Seat { rooms: Arc::clone(self), bell, turn, owes_a_try: false }
    }

    /// Decides on a release. `held_since` is `None` if the lock is not to stay with this client.
    pub fn plan_handover(&self, key: &Key, held_since: Option<Moment>) -> Handover {
        let mut rooms = locked(&self.by_key);
        let Some(room) = rooms.get_mut(key) else { return Handover::Away };
        let Some(held_since) = held_since else { return Handover::Open };
        let (began, turns) = room.streak.get_or_insert((held_since, 0));
        *turns += 1;
        if *turns >= STREAK_TURNS || Moment::now() - *began >= STREAK_TIME {
            room.streak = None;
            Handover::Away
        } else if room.waiters > 0 {
            room.owes_announcement = true;
            Handover::Local
        } else {
            Handover::Open
        }
    }

    /// Follows up a release. `heard_by_rivals` is when it was sent, if other clients heard it.
    pub fn finish_handover(&self, key: &Key, handover: Handover, heard_by_rivals: Option<Moment>) {
        match (handover, heard_by_rivals) {
            (Handover::Local, _) => self.enter(key, |room| {
                room.owes_announcement = true;
                room.bell.ring();
                self.settle_debt(room);
            }),
            (Handover::Away, Some(sent)) => self.enter(key, |room| {
                let now = Moment::now();
                room.stands_back_until = now + RIVAL_REACTION + ((now - sent) * 2).min(LINGER / 2);
                room.bell.ring();
            }),
            _ => self.peek(key, |room| room.bell.ring()),
        }
    }

    fn settle_debt(&self, room: &mut Room) {
        if room.waiters == 0 && std::mem::take(&mut room.owes_announcement) {
            let (store, key) = (Arc::clone(&self.store), room.bell.key().clone());
            self.background.spawn(async move { store.release(&key, Holder::Nobody, true).await });
        }
    }
}

/// A caller's place in the queue.
pub(super) struct Seat {
    rooms: Arc<Rooms>,
    bell: Arc<Bell>,
    /// Done once the caller is at the front.
    turn: MaybeDone<BoxFuture<'static, Option<OwnedSemaphorePermit>>>,
    /// The caller has answered the bell, and the store has not yet answered the caller.
    owes_a_try: bool,
}

impl Seat {
    /// Waits until a try is worth making, or until `limit`. `retry` comes from the last try.
    pub async fn wait_for_chance(&mut self, retry: Option<Duration>, limit: Moment) {
        let key = self.bell.key();
        self.owes_a_try = false;
        if let Some(retry) = retry {
            // The store keeps a key through the millisecond in which its time runs out.
            let next_try = Moment::now() + retry.min(LONGEST_PAUSE) + Duration::from_millis(1);
            self.rooms.peek(key, |room| room.next_try = next_try);
        }
        if timeout((limit - Moment::now()).min(QUEUED_RETRY), &mut self.turn).await.is_err() {
            return;
        }

        let pause = self.rooms.peek(key, |room| room.next_try.min(limit) - Moment::now());
        let pause = if self.bell.is_connected() { pause } else { pause.min(DEAF_RETRY) };
        if !pause.is_zero() {
            let _ = timeout(pause, self.bell.rung()).await;
        }
        self.owes_a_try = true;

        let pause = self.rooms.peek(key, |room| room.stands_back_until.min(limit) - Moment::now());
        if !pause.is_zero() {
            sleep(pause).await;
        }
        self.bell.silence();
    }

    /// The caller has the lock, for `length` at least.
    pub fn leave_with_lock(mut self, length: Duration) {
        self.owes_a_try = false;
        self.rooms.peek(self.bell.key(), |room| {
            room.owes_announcement = false;
            room.next_try = Moment::now() + length.min(LONGEST_PAUSE);
        });
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if self.owes_a_try {
            self.bell.ring();
        }
        self.rooms.enter(self.bell.key(), |room| {
            room.waiters -= 1;
            self.rooms.settle_debt(room);
        });
    }
}
