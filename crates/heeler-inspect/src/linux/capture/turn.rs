//! Whose turn it is to touch the buffer that a signal handler copies a stack into.
//!
//! ```text
//! FREE ─► RESERVED ─► a thread's id ─► COPYING ─► ANSWERED ─► FREE
//!         requester   nobody           handler    requester
//! ```
//!
//! Every handover is a release and an acquire. A requester that gives up frees the buffer, and a
//! late signal then finds nothing addressed to its thread. If the handler is already copying, the
//! requester cannot wait, as the thread may not be scheduled again for long: it leaves
//! `ABANDONED`, and the handler frees the buffer.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

// The model checker's test includes this file, and supplies its own.
use super::AtomicI32;

pub const FREE: i32 = 0;
const RESERVED: i32 = -1;
const COPYING: i32 = -2;
const ANSWERED: i32 = -3;
const ABANDONED: i32 = -4;

pub struct Turn(pub AtomicI32);

impl Turn {
    /// Whether the caller has become the requester, and has the buffer.
    pub fn reserve(&self) -> bool {
        self.advance(FREE, RESERVED)
    }

    /// For the requester: lets go of the buffer, for `tid` to fill.
    pub fn ask(&self, tid: u32) {
        self.0.store(tid.cast_signed(), Release);
    }

    /// For the handler on `tid`: runs `fill`, which has the buffer, if that thread was asked.
    pub fn answer(&self, tid: u32, fill: impl FnOnce()) {
        // The load keeps the handler from writing to, and so faulting in, pages never used.
        if self.0.load(Acquire) == tid.cast_signed() && self.advance(tid.cast_signed(), COPYING) {
            fill();
            if !self.advance(COPYING, ANSWERED) {
                self.0.store(FREE, Release);
            }
        }
    }

    /// For the requester: whether it has the buffer back, filled.
    pub fn is_answered(&self) -> bool {
        self.0.load(Acquire) == ANSWERED
    }

    /// For the requester, once, at any stage.
    pub fn withdraw(&self) {
        let next = |state| Some(if state == COPYING { ABANDONED } else { FREE });
        let _ = self.0.fetch_update(AcqRel, Acquire, next);
    }

    fn advance(&self, from: i32, to: i32) -> bool {
        self.0.compare_exchange(from, to, AcqRel, Acquire).is_ok()
    }
}
