//! Alerts to webhooks, mail, pagers and chat.
//!
//! ```no_run
//! use heeler::{Watchdog, alert::Sink};
//!
//! let dog = Watchdog::builder().alert(Sink::new("slack", "env:SLACK_WEBHOOK")?).start()?;
//! # Ok::<(), heeler::Error>(())
//! ```
//!
//! An incident makes one alert and one resolve. Storms and flaps are folded into a few messages.
//! Each sink has its own queue and thread, so a dead one delays nothing else.

mod courier;
mod http;
mod incident;
mod message;
mod outbox;
mod pace;
mod service;
mod sink;
mod target;
mod text;

use std::sync::Arc;

pub use sink::Sink;

use crate::watch::Hub;
use crate::{Builder, Result};

/// What a [`Builder`] has been told about alerts.
#[derive(Default)]
pub(crate) struct Plan {
    sinks: Vec<Sink>,
}

impl Plan {
    pub(crate) fn start(self, hub: &Hub) -> Result<()> {
        if !self.sinks.is_empty() {
            hub.add_listener(Arc::new(courier::Couriers::start(&self.sinks, hub)?));
        }
        Ok(())
    }
}

impl Builder {
    /// Sends alerts to `sink`, as well as to any added before.
    pub fn alert(mut self, sink: Sink) -> Self {
        self.alerts.sinks.push(sink);
        self
    }
}
