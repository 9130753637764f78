//! The thread that turns the scanner's notices into events, and hands them on in order.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::action::{Actions, Case};
use super::diagnose::Diagnoser;
use super::hub::Audience;
use super::scan::Notice;
use super::slot::Subject;
use crate::{Event, EventKind};

/// The time for diagnoses while notices keep coming. Past it a storm is reported without stacks.
const DIAGNOSIS_BUDGET: Duration = Duration::from_secs(3);

/// What both the dispatcher and the kill thread work with.
pub(super) struct Crew {
    pub diagnoser: Diagnoser,
    pub audience: Arc<Audience>,
    pub actions: Actions,
}

pub(super) fn run(notices: &Receiver<Notice>, crew: &Crew) {
    let mut cases = Vec::new();
    for first in notices {
        let deadline = Instant::now() + DIAGNOSIS_BUDGET;
        for notice in std::iter::once(first).chain(notices.try_iter()) {
            match notice {
                Notice::Suspect(slot, check_in) => crew.diagnoser.prepare(&slot, check_in),
                Notice::Finding(finding) => {
                    let subject = finding.slot.subject();
                    let patience = subject.map_or(Duration::ZERO, Subject::patience);
                    let event = crew.diagnoser.explain(&finding, deadline + patience);
                    crew.audience.tell(&event);
                    if let (EventKind::Stall, Some(subject)) = (event.kind, subject) {
                        subject.handle_stall();
                    }
                    if !finding.slot.group.policy.actions.is_empty() {
                        cases.push(Case { finding, event });
                    }
                }
                Notice::EndOfScan => crew.actions.submit(std::mem::take(&mut cases)),
                Notice::Paused(length) => {
                    let mut event = Event::new(EventKind::Paused, "");
                    event.silent = Some(length);
                    crew.audience.tell(&event);
                }
                Notice::Event(event) => crew.audience.tell(&event),
                Notice::Flush(reply) => drop(reply.try_send(())),
            }
        }
    }
}
