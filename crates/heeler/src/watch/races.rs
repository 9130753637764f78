//! One race a test, in every order and with every stale read that loom can give it.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use loom::{model, thread};

use super::clock::{Nanos, nanos};
use super::group::Group;
use super::inbox::{Inbox, Message};
use super::ladder::OFF;
use super::scan::Scan;
use super::slot::{End, Grace, IDLE, NO_ALLOWANCE, Slot, Target};
use crate::Policy;

const KILL: Duration = Duration::from_secs(1);
const LIMIT: Nanos = nanos(KILL);

fn slot() -> Arc<Slot> {
    let group = Group::new("workers", Policy::default().kill(KILL), Inbox::new().0);
    let grace = Grace { miss: LIMIT, stall: LIMIT, start: NO_ALLOWANCE };
    Arc::new(Slot::new("watch".into(), Arc::new(group), grace, Target::Plain(None)))
}

fn as_owner<T: 'static>(
    slot: &Arc<Slot>,
    act: impl FnOnce(&Slot) -> T + 'static,
) -> thread::JoinHandle<T> {
    let slot = slot.clone();
    thread::spawn(move || act(&slot))
}

#[test]
fn a_beat_during_a_reading_is_seen_exactly_once() {
    model(|| {
        let slot = slot();
        let owner = as_owner(&slot, |slot| slot.beat(Location::caller()));
        let during = slot.read().is_alive();
        owner.join().unwrap();
        assert_ne!(during, slot.read().is_alive());
    });
}

#[test]
fn leaving_a_long_scope_never_holds_its_silence_against_the_short_limit() {
    for allowance in [IDLE, 100 * LIMIT] {
        model(move || {
            let (slot, mut scan) = (slot(), Scan::new());
            slot.allow(allowance, None);
            scan.add(slot.clone(), 0);
            scan.handle_timeout(&mut || LIMIT);
            let owner = as_owner(&slot, |slot| slot.allow(NO_ALLOWANCE, None));
            scan.handle_timeout(&mut || 50 * LIMIT);
            owner.join().unwrap();
            scan.handle_timeout(&mut || 50 * LIMIT + LIMIT / 10);
            assert!(scan.outbox().victims.is_empty() && scan.outbox().notices.is_empty());
        });
    }
}

#[test]
fn the_last_beat_is_seen_no_later_than_the_end() {
    model(|| {
        let slot = slot();
        let owner = as_owner(&slot, |slot| {
            slot.beat(Location::caller());
            slot.end(End::Dropped);
        });
        let reading = slot.read();
        assert!(reading.end.is_none() || reading.is_alive());
        owner.join().unwrap();
    });
}

#[test]
fn a_watch_ends_once() {
    model(|| {
        let slot = slot();
        let owner = as_owner(&slot, |slot| slot.end(End::Dropped));
        let finished = slot.end(End::Finished);
        assert_ne!(owner.join().unwrap(), finished);
        assert_eq!(slot.ended() == Some(End::Finished), finished);
    });
}

/// A lost wake-up leaves the scanner parked, which loom reports as a deadlock.
#[test]
fn a_new_watch_wakes_a_scanner_that_is_about_to_sleep_too_long() {
    model(|| {
        let ((inbox, reader), slot) = (Inbox::new(), slot());
        reader.attach();
        assert!(reader.may_sleep(slot.scan_interval()));
        thread::spawn(move || inbox.send(Message::Add(slot)));
        if reader.may_sleep(OFF) {
            thread::park();
        }
        assert!(!reader.is_empty());
    });
}
