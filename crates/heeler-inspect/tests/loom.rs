//! The interleavings of the handover between a requester and a signal handler.
#![cfg(heeler_loom)]
#![allow(unsafe_code)]

#[path = "../src/linux/capture/turn.rs"]
mod turn;

use loom::cell::Cell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicI32;

use self::turn::{FREE, Turn};

/// loom fails the test if two threads can touch `buffer` without a handover between them.
struct Slot {
    turn: Turn,
    buffer: Cell<u32>,
}

// SAFETY: that `turn` makes it so is what is tested.
unsafe impl Sync for Slot {}

impl Slot {
    /// Asks `tid`, looks once and gives up.
    fn request(&self, tid: u32) {
        if self.turn.reserve() {
            self.buffer.set(0);
            self.turn.ask(tid);
            if self.turn.is_answered() {
                assert_eq!(self.buffer.get(), tid);
            }
            self.turn.withdraw();
        }
    }
}

#[test]
fn a_late_handler_never_spoils_the_next_request_nor_leaks_the_buffer() {
    // Unbounded, it takes minutes. `LOOM_MAX_PREEMPTIONS` raises the bound.
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(|| {
        let slot = Arc::new(Slot { turn: Turn(AtomicI32::new(FREE)), buffer: Cell::new(0) });
        let handlers = [7, 8].map(|tid| {
            let slot = Arc::clone(&slot);
            loom::thread::spawn(move || slot.turn.answer(tid, || slot.buffer.set(tid)))
        });
        slot.request(7);
        slot.request(8);
        handlers.into_iter().for_each(|handler| handler.join().unwrap());
        assert!(slot.turn.reserve());
    });
}
