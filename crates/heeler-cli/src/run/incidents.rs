//! Which of the job's alarms are open, so that each gets one recovery.
//!
//! A run that goes wrong abandons its watch, and the next watch's first beat makes the watchdog
//! report a recovery: from the stall if there was one, and otherwise from the failure. Any other
//! failure is ours to close.

use heeler::EventKind;

#[derive(Default)]
pub struct Incidents {
    has_stall: bool,
    has_failure: bool,
    has_abandoned_watch: bool,
}

impl Incidents {
    /// Call it for an event of our own making.
    pub fn handle_announcement(&mut self, kind: EventKind) {
        match kind {
            EventKind::Failed | EventKind::GaveUp => self.has_failure = true,
            EventKind::Recovered | EventKind::Exited => self.has_failure = false,
            _ => {}
        }
    }

    pub fn handle_stall(&mut self) {
        self.has_stall = true;
    }

    pub fn handle_abandoned_watch(&mut self) {
        self.has_abandoned_watch = true;
    }

    /// Call it for a recovery that the watchdog reports.
    pub fn handle_recovery(&mut self) {
        self.has_abandoned_watch = false;
        if !std::mem::take(&mut self.has_stall) {
            self.has_failure = false;
        }
    }

    pub fn has_failure(&self) -> bool {
        self.has_failure
    }

    pub fn has_abandoned_watch(&self) -> bool {
        self.has_abandoned_watch
    }

    /// Whether a failure is open that no first beat will close.
    pub fn needs_own_recovery(&self) -> bool {
        self.has_failure && (self.has_stall || !self.has_abandoned_watch)
    }
}
