//! Adds where and why to a finding, on a thread of its own and within a time limit.

use std::collections::HashMap;
use std::time::Instant;

use heeler_inspect::{Cause, Diagnosis, Inspector, Sample, ThreadId};

use super::clock::Nanos;
use super::scan::Finding;
use super::slot::Slot;
use super::worker::Worker;
use crate::{Event, Result};

const MAX_SAMPLES: usize = 4096;

/// One look at a silent watch.
pub(crate) struct Exam<'a> {
    desk: &'a mut Desk,
    finding: &'a Finding,
}

impl Exam<'_> {
    /// For looks at other threads than the watch's own.
    pub fn inspector(&mut self) -> &mut Inspector {
        &mut self.desk.inspector
    }

    /// The event that is about to be reported.
    pub fn kind(&self) -> crate::EventKind {
        self.finding.kind
    }

    /// Whether the silence went on until the last scan, and no beat has come since.
    pub fn is_still_silent(&self) -> bool {
        self.finding.slot.is_silent_since(self.finding.check_in)
    }

    /// The cause and stack of `thread`. The stack is left out if the work moved on first.
    pub fn thread(&mut self, thread: ThreadId) -> Diagnosis {
        let Finding { slot, check_in, .. } = self.finding;
        let since = self.desk.samples.get(&thread).filter(|(began, _)| began == check_in);
        let since = since.map(|&(_, sample)| sample);
        self.desk.inspector.thread(thread, since, &|| slot.is_silent_since(*check_in))
    }
}

struct Desk {
    inspector: Inspector,
    /// For each thread, the start of a silence and a sample taken during it.
    samples: HashMap<ThreadId, (Nanos, Sample)>,
}

impl Desk {
    fn diagnose(&mut self, finding: &Finding) -> Diagnosis {
        let mut exam = Exam { desk: self, finding };
        let own = finding.slot.subject().and_then(|subject| subject.diagnose(&mut exam));
        own.or_else(|| Some(exam.thread(finding.slot.thread()?)))
            .unwrap_or_else(|| awaiting(finding))
    }
}

fn awaiting(finding: &Finding) -> Diagnosis {
    let summary = match finding.last_beat {
        Some(place) => format!("awaiting something after {}:{}", place.file(), place.line()),
        None => "awaiting something before its first beat".to_owned(),
    };
    Diagnosis::new(Cause::Awaiting, summary + " (a task has no stack of its own)")
}

pub(super) fn unknown(why: &str) -> Diagnosis {
    Diagnosis::new(Cause::Unknown, format!("unknown: {why}"))
}

pub(super) struct Diagnoser(Worker<Desk>);

impl Diagnoser {
    pub fn spawn() -> Result<Self> {
        let desk = Desk { inspector: Inspector::new(), samples: HashMap::new() };
        Worker::spawn("inspect", 256, desk).map(Self)
    }

    /// Samples a thread ahead of its report, so that the report need not wait to measure CPU use.
    pub fn prepare(&self, slot: &Slot, check_in: Nanos) {
        let Some(thread) = slot.thread().filter(|_| self.0.pending() < 128) else { return };
        self.0.submit(move |desk| {
            if desk.samples.len() == MAX_SAMPLES {
                desk.samples.clear();
            }
            desk.samples.extend(Sample::take(thread).map(|sample| (thread, (check_in, sample))));
        });
    }

    /// The finding as an event, with as much of a diagnosis as can be had by `deadline`.
    pub fn explain(&self, finding: &Finding, deadline: Instant) -> Event {
        let mut event = self.diagnosed(finding, deadline);
        if let Some(subject) = finding.slot.subject() {
            subject.annotate(&mut event);
        }
        event
    }

    fn diagnosed(&self, finding: &Finding, deadline: Instant) -> Event {
        let event = finding.to_event();
        let subject = finding.slot.subject();
        if !finding.is_silence() {
            event
        } else if subject.is_none() && event.thread.is_none() {
            event.with_diagnosis(awaiting(finding))
        } else if Instant::now() >= deadline {
            event.with_diagnosis(unknown("too many watches went silent at once to look at each"))
        } else {
            let finding = finding.clone();
            let diagnosis = self.0.call(deadline, move |desk| desk.diagnose(&finding));
            event
                .with_diagnosis(diagnosis.unwrap_or_else(|| unknown("the diagnosis took too long")))
        }
    }
}
