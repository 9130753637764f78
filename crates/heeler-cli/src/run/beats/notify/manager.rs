//! What a job's `sd_notify` messages do to its watch.

use std::time::{Duration, Instant};

use heeler::{OnTask, Scope, TaskWatch};

use super::directive::{Directive, LONGEST_LIMIT};
use crate::run::beats::{Limits, Pulse};
use crate::run::inbox::{Message, Postbox};
use crate::run::plan::DEFAULT_SHUTDOWN_TIME;

pub struct Manager<'a> {
    watch: &'a TaskWatch,
    pulse: &'a Pulse,
    postbox: Postbox,
    grace: Duration,
    /// When the next beat is due.
    due: Instant,
    /// From `WATCHDOG_USEC=`. It waits for the end of start-up.
    wanted_grace: Option<Duration>,
    own_grace: Option<Scope<'a, OnTask>>,
    /// A different limit, until the next beat.
    exception: Option<Scope<'a, OnTask>>,
    is_triggered: bool,
    is_stopping: bool,
}

impl<'a> Manager<'a> {
    pub fn new(watch: &'a TaskWatch, pulse: &'a Pulse, limits: &Limits, postbox: Postbox) -> Self {
        Self {
            watch,
            pulse,
            postbox,
            grace: limits.grace,
            due: Instant::now() + limits.start_grace,
            wanted_grace: None,
            own_grace: None,
            exception: None,
            is_triggered: false,
            is_stopping: false,
        }
    }

    pub fn leave(self) {
        // Leaving a scope is a beat, and the job's end must not pass for one.
        std::mem::forget((self.own_grace, self.exception));
    }

    pub fn handle(&mut self, directive: Directive) {
        // A trigger stands until the watchdog has seen it.
        if self.pulse.is_condemned() || (self.is_triggered && !self.watch.as_ref().is_stalled()) {
            return;
        }
        match directive {
            Directive::Beat => self.beat(),
            Directive::Trigger if self.is_triggered => {}
            Directive::Trigger => {
                self.is_triggered = true;
                self.pulse.set_remark(Some("it sent WATCHDOG=trigger".to_owned()));
                self.exception = Some(self.watch.allow(Duration::ZERO));
            }
            Directive::Grace(grace) => {
                if grace == LONGEST_LIMIT {
                    let detail = "has switched off its limit with WATCHDOG_USEC";
                    self.postbox.offer(Message::Warning(detail.to_owned()));
                }
                self.wanted_grace = Some(grace);
                if self.pulse.first_beat().is_some() {
                    self.beat();
                }
            }
            Directive::Extend(limit) => self.extend(limit),
            // Saying so again is no progress.
            Directive::Stopping if self.is_stopping => {}
            Directive::Stopping => {
                self.is_stopping = true;
                self.extend(DEFAULT_SHUTDOWN_TIME);
            }
            Directive::Status(text) => self.postbox.offer(Message::Status(text.to_owned())),
        }
    }

    fn beat(&mut self) {
        if std::mem::take(&mut self.is_triggered) {
            self.pulse.set_remark(None);
        }
        if let Some(grace) = self.wanted_grace.take() {
            self.grace = grace;
            self.own_grace = Some(self.watch.allow(self.grace));
        }
        self.exception = None;
        self.due = Instant::now() + self.grace;
        let is_first = self.pulse.first_beat().is_none();
        self.pulse.beat_on(self.watch);
        if is_first {
            self.postbox.offer(Message::Wake);
        }
    }

    /// Never shortens the time that is left.
    fn extend(&mut self, limit: Duration) {
        if Instant::now() + limit > self.due {
            self.due = Instant::now() + limit;
            self.exception = Some(self.watch.allow(limit));
        }
    }
}
