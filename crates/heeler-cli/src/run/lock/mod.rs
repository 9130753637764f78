//! `--lock` and `--once-per`: waiting for our turn, and giving it back.

mod errand;
mod lease;
mod timing;

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::Context;
use heeler::lock::{self, Cancel, ErrorKind, Loss};
use heeler::{Event, EventKind, Secret, format_duration};

pub use self::errand::Parting;
use self::errand::{Errand, News};
pub use self::lease::Lease;
pub use self::timing::Timing;
use super::args::{Args, Restart};
use super::ending::{self, Ending};
use super::inbox::{Message, spawn};
use super::station::Station;

/// After a signal, a release that is slower than this is left to the lease.
const HURRIED_RELEASE_TIME: Duration = Duration::from_millis(400);

/// The way to the lock.
pub struct Turnstile {
    errand: Errand,
    cancel: Cancel,
    /// The lock reports a loss itself, under its own name, and then that it was taken again.
    was_lost: bool,
}

pub enum Claim {
    Held(Turn),
    Denied(Ending),
}

/// The lock, while we hold it. Dropping this does not release it: the job may not be gone.
pub struct Turn {
    pub lease: Lease,
    line: Line,
}

/// Our end of a running [`Errand`].
struct Line {
    news: Receiver<News>,
    parting: Sender<Parting>,
}

impl Turnstile {
    /// Checks the settings. It does not contact the store.
    pub fn new(name: &str, store: &Secret, args: &Args, station: &Station) -> anyhow::Result<Self> {
        let builder = lock::Locks::builder(store.expose()).watchdog(&station.dog);
        let locks = builder.build().context("--store")?.blocking();
        let cancel = Cancel::new();
        let lock = locks.lock(name).lease(station.plan.timing.lease);
        let lock = lock.fenced().wait_out_failover().cancel_on(&cancel);
        lock.validate().context("--lock")?;
        let errand = Errand {
            locks,
            lock,
            wait: args.wait.or(args.once_per.map(|_| Duration::ZERO)),
            once_per: args.once_per,
            is_patient: args.restart != Restart::No,
        };
        Ok(Self { errand, cancel, was_lost: false })
    }

    /// Waits for the lock, or for a signal that asks us to end.
    pub fn enter(&mut self, station: &mut Station) -> anyhow::Result<Claim> {
        let line = self.send_errand(station)?;
        let name = self.errand.lock.name();
        let ending = loop {
            let Some(news) = station.wait_for(None, || line.news.try_recv().ok()) else {
                // The lock may come to us this very moment, as when all hosts are stopped at once.
                self.cancel.cancel();
                self.part(&line, Parting::Interrupted, station);
                break station.interruption();
            };
            match news {
                News::Held(hold) => {
                    if !self.was_lost {
                        let fence = hold.token().unwrap_or_default();
                        let detail = format_args!("holds the lock {name:?} with fence {fence}");
                        station.emit(EventKind::LockAcquired, detail);
                    }
                    let lease = Lease { hold, timing: station.plan.timing };
                    return Ok(Claim::Held(Turn { lease, line }));
                }
                News::Standby => {
                    let subject = if self.was_lost { name } else { &station.plan.name };
                    let event = Event::new(EventKind::Standby, subject);
                    station
                        .announce(event.with_detail(format_args!("waits for the lock {name:?}")));
                    station.hand_incidents_over();
                }
                News::Outage(error) => {
                    station.emit(EventKind::Warning, format_args!("keeps trying: {error}"));
                }
                News::LongOutage(error) => {
                    station.emit(EventKind::Failed, format_args!("cannot take its lock: {error}"));
                }
                News::Skipped(left) => {
                    let left = format_duration(left);
                    let detail = format_args!("has already succeeded, and may run again in {left}");
                    let event = station.emit(EventKind::Skipped, detail);
                    // Cron would mail the line, but a person would take silence for a run.
                    if io::stderr().is_terminal() {
                        let _ = writeln!(io::stderr(), "heeler: {}", event.headline());
                    }
                    station.tell_ready();
                    break Ending::quiet(0);
                }
                News::Failed(error) => break refusal(&error, station),
                News::MarkNotWritten(_) | News::Released(_) => {}
            }
            // Someone else's turn, or someone else's outage, is no fault of this process.
            station.tell_ready();
        };
        Ok(Claim::Denied(ending))
    }

    pub fn leave(&mut self, turn: Turn, parting: Parting, station: &mut Station) {
        self.part(&turn.line, parting, station);
        self.was_lost = turn.lease.loss() != Some(Loss::Released);
    }

    fn send_errand(&self, station: &Station) -> io::Result<Line> {
        let (teller, news) = mpsc::channel();
        let (parting, asked_to_part) = mpsc::channel();
        let (errand, postbox) = (self.errand.clone(), station.inbox.postbox().clone());
        spawn("heeler-errand", move || {
            errand.run(&asked_to_part, &|news| {
                let _ = teller.send(news);
                postbox.post(Message::Wake);
            });
            drop(teller);
            postbox.post(Message::Wake);
        })?;
        Ok(Line { news, parting })
    }

    /// Has the errand give back whatever it holds, and waits for its end.
    fn part(&self, line: &Line, parting: Parting, station: &mut Station) {
        let _ = line.parting.send(parting);
        let mut last_words = Vec::new();
        let mut has_ended = || loop {
            match line.news.try_recv() {
                Ok(news) => last_words.push(news),
                Err(why) => break (why == TryRecvError::Disconnected).then_some(()),
            }
        };
        if station.shutdown.is_some() || station.wait_for(None, &mut has_ended).is_none() {
            station.wait_for(Some(Instant::now() + HURRIED_RELEASE_TIME), has_ended);
        }
        for news in last_words {
            let (kind, detail) = match news {
                News::Released(Ok(())) => {
                    let name = self.errand.lock.name();
                    (EventKind::LockReleased, format!("released the lock {name:?}"))
                }
                News::Released(Err(error)) if error.kind() != ErrorKind::Lost => {
                    (EventKind::Warning, format!("leaves its lock to expire: {error}"))
                }
                News::MarkNotWritten(error) => {
                    let detail = "may run again in this period, as its success was not recorded";
                    (EventKind::Warning, format!("{detail}: {error}"))
                }
                _ => continue,
            };
            station.emit(kind, detail);
        }
    }
}

fn refusal(error: &lock::Error, station: &mut Station) -> Ending {
    let (kind, status) = match error.kind() {
        ErrorKind::Busy => (EventKind::Warning, ending::LOCK_BUSY),
        _ if error.is_transient() => (EventKind::Failed, ending::STORE_UNREACHABLE),
        _ => (EventKind::Failed, ending::OWN_ERROR),
    };
    Ending::imposed(status, station.emit(kind, format_args!("did not run: {error}")))
}
