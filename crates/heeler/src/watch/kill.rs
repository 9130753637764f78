//! Ends the process.
//!
//! The kill thread reports, runs the actions, flushes and aborts. Any of that may hang, so the
//! scanner waits out the time allowed and then aborts by itself, without a lock or an allocation.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use heeler_inspect::{ThreadId, abort_thread};

use super::action::{ABORT_WAIT, Case};
use super::dispatch::Crew;
use super::scan::{Finding, MAX_VICTIMS};
use super::worker;
use crate::Result;

pub(super) struct Trigger {
    /// The victims, then `None`.
    victims: SyncSender<Option<Finding>>,
    patience: Duration,
}

impl Trigger {
    pub fn spawn(crew: Weak<Crew>, patience: Duration) -> Result<Self> {
        let (victims, receiver) = mpsc::sync_channel(MAX_VICTIMS + 1);
        worker::spawn("kill", move || take_leave(&receiver, &crew, patience))?;
        Ok(Self { victims, patience })
    }

    /// Kills on account of `victims`, of which there must be at least one.
    pub fn pull(&self, victims: &mut Vec<Finding>) -> ! {
        let abort = Abort::of(&victims[0]);
        for victim in victims.drain(..).map(Some).chain([None]) {
            let _ = self.victims.try_send(victim);
        }
        std::thread::sleep(self.patience);
        abort.run()
    }
}

fn take_leave(receiver: &Receiver<Option<Finding>>, crew: &Weak<Crew>, patience: Duration) {
    let victims: Vec<_> = receiver.iter().map_while(|victim| victim).collect();
    let (Some(first), Some(crew)) = (victims.first(), crew.upgrade()) else { return };
    let (abort, started) = (Abort::of(first), Instant::now());
    crew.audience.aborting.store(true, Relaxed);
    let explain = |finding: Finding| {
        let mut event = crew.diagnoser.explain(&finding, started + patience / 2);
        event.fatal = true;
        crew.audience.tell(&event.clone().with_detail("aborting the process"));
        Case { finding, event }
    };
    let cases: Arc<[Case]> = victims.into_iter().map(explain).collect();
    crew.actions.run_before_abort(&cases, started + patience * 3 / 4);
    // The second flush writes out what the first could not deliver.
    crew.audience.flush(started + patience * 9 / 10);
    crew.audience.flush(started + patience);
    abort.run()
}

struct Abort {
    thread: Option<ThreadId>,
    wait: Duration,
}

impl Abort {
    fn of(victim: &Finding) -> Self {
        let wait = victim.slot.group.abort_wait(victim.kind).unwrap_or(ABORT_WAIT);
        Self { thread: victim.slot.thread(), wait }
    }

    /// Aborts on the stuck thread, so that the core dump opens on its stack. It may have the
    /// signal blocked, or be in a sleep that no signal ends.
    fn run(self) -> ! {
        if let Some(thread) = self.thread {
            abort_thread(thread);
            std::thread::sleep(self.wait);
        }
        std::process::abort()
    }
}
