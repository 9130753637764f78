//! A thread that pushes readings somewhere at an interval.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use super::reading::{Reader, Reading};
use crate::text::check_duration;
use crate::watch::{lock, spawn};
use crate::{Result, Watchdog};

/// Longer than a reading can take, which is two questions to the scanner.
const LAST_PUSH: Duration = Duration::from_secs(3);

/// Pushes statistics at an interval. Dropping it pushes once more, and stops.
#[derive(Debug)]
#[must_use = "dropping a reporter stops it"]
pub struct Reporter {
    stop: Sender<()>,
    stopped: Mutex<Receiver<()>>,
}

impl Reporter {
    pub(super) fn start(
        name: &str,
        dog: &Watchdog,
        interval: Duration,
        mut push: impl FnMut(&Reading) + Send + 'static,
    ) -> Result<Self> {
        check_duration("the interval", interval)?;
        let ((stop, orders), (running, stopped)) = (mpsc::channel(), mpsc::channel());
        let dog = dog.clone();
        spawn(name, move || {
            let mut reader = Reader::per_interval();
            while orders.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                push(&reader.read(&dog));
            }
            push(&reader.read(&dog));
            // In this order, so that the application's handle is the last and does the final flush.
            drop(dog);
            drop(running);
        })?;
        Ok(Self { stop, stopped: Mutex::new(stopped) })
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = lock(&self.stopped).recv_timeout(LAST_PUSH);
    }
}
