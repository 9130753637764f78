//! Decides what each watch's silence means. It has no thread, and is told the time.
//!
//! Watches are kept in lanes by how often they need a look. A pass over a lane finds the beats;
//! a watch whose next threshold falls before the next pass gets a look of its own at that moment.
//!
//! Call [`Scan::add`] for each new watch and [`Scan::handle_timeout`] once
//! [`Scan::poll_timeout`] has come, then empty the outbox. An early call is harmless. Nothing
//! allocates between a silence and its kill, since the stuck thread may hold the allocator's lock.

mod entry;
mod graveyard;
mod outbox;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::clock::Nanos;
use super::group::Group;
use super::ladder::{OFF, Rung};
use super::slot::{End, Reading, Slot};
use crate::EventKind;
use crate::stats::WatchState;
use entry::{Entry, Moment};
use graveyard::Graveyard;
pub(super) use outbox::{Finding, MAX_VICTIMS, Notice, Outbox};

/// Watches looked at in one go, so that a long lane never holds up a quick one.
const CHUNK: usize = 256;

struct Lane {
    group: Arc<Group>,
    interval: Nanos,
    entries: Vec<Entry>,
    next_pass: Nanos,
    /// Where the pass under way has got to.
    cursor: Option<usize>,
    /// Whether that pass has met a watch that has ended.
    has_retired: bool,
}

impl Lane {
    fn is_for(&self, slot: &Slot, interval: Nanos) -> bool {
        self.interval == interval && Arc::ptr_eq(&self.group, &slot.group)
    }
}

struct Appointment {
    time: Nanos,
    slot: Arc<Slot>,
}

/// What a look at one watch may change, besides the watch.
struct Books {
    outbox: Outbox,
    graveyard: Graveyard,
    appointments: BinaryHeap<Appointment>,
    /// A group with a watch past its multikill limit.
    census: Option<Arc<Group>>,
}

pub(super) struct Scan {
    /// Quickest first.
    lanes: Vec<Lane>,
    books: Books,
    /// Room for one chunk's readings.
    readings: Vec<Reading>,
}

impl Scan {
    pub fn new() -> Self {
        let books = Books {
            outbox: Outbox::new(),
            graveyard: Graveyard::default(),
            appointments: BinaryHeap::with_capacity(CHUNK),
            census: None,
        };
        Self { lanes: Vec::new(), books, readings: Vec::with_capacity(CHUNK) }
    }

    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.books.outbox
    }

    /// Starts the watch's first silence. `now` must have been read after the watch was made.
    pub fn add(&mut self, slot: Arc<Slot>, now: Nanos) {
        slot.check_in.store(now, Relaxed);
        let interval = slot.scan_interval();
        let found = self.lanes.iter().position(|lane| lane.is_for(&slot, interval));
        let lane = found.unwrap_or_else(|| {
            let (group, next_pass) = (slot.group.clone(), now + interval);
            let place = self.lanes.partition_point(|lane| lane.interval <= interval);
            let lane = Lane {
                group,
                interval,
                entries: Vec::new(),
                next_pass,
                cursor: None,
                has_retired: false,
            };
            self.lanes.insert(place, lane);
            place
        });
        let entries = &mut self.lanes[lane].entries;
        slot.index.store(entries.len() as u32, Relaxed);
        let mut entry = Entry::new(slot);
        // Most deadlines end before the scanner first sees them, and need no place in a lane.
        if entry.slot.ended().is_some() {
            let moment = Moment { before: now, after: now, next_pass: now };
            entry.judge(entry.slot.read(), moment, &mut self.books);
        } else {
            entries.push(entry);
        }
    }

    /// When there is next something to do.
    pub fn poll_timeout(&self) -> Option<Nanos> {
        let passes = self.lanes.iter().map(|lane| lane.cursor.map_or(lane.next_pass, |_| 0));
        passes.chain(self.books.appointments.peek().map(|next| next.time)).min()
    }

    /// The longest that the scanner will now sleep.
    pub fn shortest_interval(&self) -> Nanos {
        self.lanes.first().map_or(OFF, |lane| lane.interval)
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    /// Keeps the appointments that have come, and takes each pass that is due one chunk further.
    pub fn handle_timeout(&mut self, clock: &mut impl FnMut() -> Nanos) {
        let now = clock();
        for _ in 0..CHUNK {
            let appointments = &mut self.books.appointments;
            if appointments.peek().is_none_or(|next| next.time > now) {
                break;
            }
            if let Some(Appointment { slot, .. }) = appointments.pop() {
                self.look_at(&slot, clock);
            }
        }
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            if lane.cursor.is_none() && lane.next_pass <= now {
                lane.cursor = Some(0);
                lane.next_pass = now + lane.interval;
            }
            advance(lane, &mut self.readings, &mut self.books, clock);
            self.take_census(now);
        }
        self.lanes.retain(|lane| !lane.entries.is_empty());
        self.books.outbox.end_scan();
    }

    /// Looks at one watch out of turn.
    pub fn look_at(&mut self, slot: &Arc<Slot>, clock: &mut impl FnMut() -> Nanos) {
        if let Some((entry, next_pass)) = find(&mut self.lanes, slot) {
            let (before, reading, after) = (clock(), slot.read(), clock());
            entry.judge(reading, Moment { before, after, next_pass }, &mut self.books);
            self.take_census(before);
        }
    }

    /// Ends the process on account of one watch, whatever its policy says.
    pub fn condemn(&mut self, slot: &Arc<Slot>, now: Nanos) {
        if let Some((entry, _)) = find(&mut self.lanes, slot) {
            self.books.outbox.report(entry.finding(EventKind::Kill, now, slot.grace.stall));
        }
    }

    fn take_census(&mut self, now: Nanos) {
        let Some(group) = self.books.census.take() else { return };
        let members = || {
            let lanes = self.lanes.iter().filter(|lane| Arc::ptr_eq(&lane.group, &group));
            lanes.flat_map(|lane| &lane.entries).filter(|entry| entry.slot.ended().is_none())
        };
        let stuck = || members().filter_map(|entry| entry.multikill_finding(now));
        if stuck().count() as u64 >= group.multikill_quorum(members().count() as u64) {
            stuck().for_each(|finding| self.books.outbox.report(finding));
        }
    }

    /// Every live watch, then the dead.
    pub fn slots(&self) -> impl Iterator<Item = &Arc<Slot>> {
        let entries = self.entries().filter(|entry| !entry.retired);
        entries.map(|entry| &entry.slot).chain(self.books.graveyard.slots())
    }

    /// The watches that fail a liveness probe.
    pub fn troubled(&self) -> impl Iterator<Item = &Arc<Slot>> {
        let stalled = self.entries().filter(|entry| entry.ladder.has_passed(Rung::Stall));
        let stalled = stalled.map(|entry| &entry.slot).filter(|slot| {
            slot.state() == WatchState::Stalled
                && slot.ended() != Some(End::Finished)
                && !slot.may_be_saturated()
        });
        let dead = self.books.graveyard.slots();
        stalled.chain(dead.filter(|slot| slot.ended() != Some(End::Abandoned)))
    }

    pub fn starting(&self) -> u64 {
        self.entries().filter(|entry| entry.is_starting()).count() as u64
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.lanes.iter().flat_map(|lane| &lane.entries)
    }
}

fn find<'a>(lanes: &'a mut [Lane], slot: &Arc<Slot>) -> Option<(&'a mut Entry, Nanos)> {
    let interval = slot.scan_interval();
    let lane = lanes.iter_mut().find(|lane| lane.is_for(slot, interval))?;
    let entry = lane.entries.get_mut(slot.index.load(Relaxed) as usize)?;
    Arc::ptr_eq(&entry.slot, slot).then_some((entry, lane.next_pass))
}

/// Takes a pass one chunk further, and at its end drops the watches that have ended.
fn advance(
    lane: &mut Lane,
    readings: &mut Vec<Reading>,
    books: &mut Books,
    clock: &mut impl FnMut() -> Nanos,
) {
    let Some(start) = lane.cursor else { return };
    let end = (start + CHUNK).min(lane.entries.len());
    let chunk = &mut lane.entries[start..end];
    let before = clock();
    readings.extend(chunk.iter().map(|entry| entry.slot.read()));
    let moment = Moment { before, after: clock(), next_pass: lane.next_pass };
    for (entry, reading) in chunk.iter_mut().zip(readings.drain(..)) {
        entry.judge(reading, moment, books);
        lane.has_retired |= entry.retired;
    }
    lane.cursor = (end < lane.entries.len()).then_some(end);
    if lane.cursor.is_none() && std::mem::take(&mut lane.has_retired) {
        sweep(&mut lane.entries);
    }
}

fn sweep(entries: &mut Vec<Entry>) {
    let mut index = 0;
    while let Some(offset) = entries[index..].iter().position(|entry| entry.retired) {
        index += offset;
        entries.swap_remove(index);
        if let Some(moved) = entries.get(index) {
            moved.slot.index.store(index as u32, Relaxed);
        }
    }
    if entries.capacity() > CHUNK.max(entries.len() * 4) {
        entries.shrink_to(entries.len() * 2);
    }
}

// Reversed, so that the heap gives the earliest first.
impl Ord for Appointment {
    fn cmp(&self, other: &Self) -> Ordering {
        other.time.cmp(&self.time)
    }
}

impl PartialOrd for Appointment {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Appointment {
    fn eq(&self, other: &Self) -> bool {
        self.time == other.time
    }
}

impl Eq for Appointment {}
