//! Runs each group's actions in order, and gets past one that hangs or panics.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Kind;
use super::backtrace::Backtrace;
use super::profile::Profile;
use crate::text::panic_message;
use crate::watch::group::Group;
use crate::watch::hub::Hub;
use crate::watch::scan::Finding;
use crate::watch::worker::Worker;
use crate::{Error, Event, EventKind, Result};

/// How long an action holds up the next one.
const TURN: Duration = Duration::from_secs(1);
const QUEUE: usize = 64;

pub(in crate::watch) type ActionFn = Arc<dyn Fn(&[Event]) + Send + Sync>;

/// An event, and the watch that it is about.
#[derive(Clone)]
pub(in crate::watch) struct Case {
    pub finding: Finding,
    pub event: Event,
}

/// An action's body. It is told when the process is going to abort, if it is.
type Perform = Box<dyn FnMut(&[Case], Option<Instant>) -> Result<()> + Send>;

struct Step {
    group: Arc<Group>,
    event: EventKind,
    name: String,
    worker: Worker<Perform>,
    hub: Hub,
}

impl Step {
    fn applies_to(&self, case: &Case) -> bool {
        case.finding.kind == self.event && Arc::ptr_eq(&case.finding.slot.group, &self.group)
    }

    fn run(&self, cases: &[Case], until: Instant, abort_at: Option<Instant>) {
        let cases: Vec<_> = cases.iter().filter(|case| self.applies_to(case)).cloned().collect();
        if cases.is_empty() {
            return;
        }
        let (hub, name) = (self.hub.clone(), self.name.clone());
        let job = move |perform: &mut Perform| {
            let fault = match catch_unwind(AssertUnwindSafe(|| perform(&cases, abort_at))) {
                Ok(Ok(())) => return,
                Ok(Err(error)) => error.to_string(),
                Err(panic) => format!("it panicked: {}", panic_message(&*panic)),
            };
            complain(&hub, &name, &fault);
        };
        // One that is still at earlier work has had its turn.
        match self.worker.pending() {
            0 | 1 => drop(self.worker.call(until, job)),
            _ if self.worker.submit(job) => {}
            _ => complain(&self.hub, &self.name, "it has not returned from earlier events"),
        }
    }
}

fn complain(hub: &Hub, action: &str, fault: &str) {
    hub.counters.failed_actions.fetch_add(1, Relaxed);
    let detail = format_args!("the action {action:?} failed: {fault}");
    hub.emit(Event::new(EventKind::Warning, "").with_detail(detail));
}

pub(in crate::watch) struct Actions {
    steps: Arc<[Step]>,
    /// Waits on the steps, so that the dispatcher does not. Absent when there are none.
    conductor: Option<Worker<()>>,
    hub: Hub,
}

impl Actions {
    pub fn spawn(
        groups: &[Arc<Group>],
        named: &HashMap<String, ActionFn>,
        hub: &Hub,
    ) -> Result<Self> {
        let mut steps = Vec::new();
        for group in groups {
            for event in [EventKind::Kill, EventKind::Multikill, EventKind::Stall, EventKind::Miss]
            {
                let actions = group.policy.actions.iter().filter(|(on, _)| *on == event);
                for (_, action) in actions {
                    let Some((name, perform)) = prepare(&action.kind, named)? else { break };
                    let worker = Worker::spawn("action", QUEUE, perform)?;
                    steps.push(Step {
                        group: group.clone(),
                        event,
                        name,
                        worker,
                        hub: hub.clone(),
                    });
                }
            }
        }
        let conductor = (!steps.is_empty()).then(|| Worker::spawn("actions", 1024, ()));
        Ok(Self { steps: steps.into(), conductor: conductor.transpose()?, hub: hub.clone() })
    }

    /// Queues the actions for the findings of one scan.
    pub fn submit(&self, cases: Vec<Case>) {
        let Some(conductor) = self.conductor.as_ref().filter(|_| !cases.is_empty()) else { return };
        let steps = self.steps.clone();
        let queued = conductor.submit(move |()| {
            steps.iter().for_each(|step| step.run(&cases, Instant::now() + TURN, None));
        });
        self.hub.counters.dropped_events.fetch_add((!queued).into(), Relaxed);
    }

    /// Runs the actions for a fatal event. Each gets an equal share of the time that is left.
    pub fn run_before_abort(&self, cases: &[Case], deadline: Instant) {
        let steps: Vec<_> = self.steps.iter().filter(|step| step.applies_to(&cases[0])).collect();
        for (index, step) in steps.iter().enumerate() {
            let now = Instant::now();
            let until =
                now + deadline.saturating_duration_since(now) / (steps.len() - index) as u32;
            step.run(cases, until, Some(until));
        }
    }
}

/// The name and body of an action. An abort has none: the scanner sees to it.
fn prepare(kind: &Kind, named: &HashMap<String, ActionFn>) -> Result<Option<(String, Perform)>> {
    Ok(Some(match kind {
        Kind::Abort { .. } => return Ok(None),
        Kind::Backtrace { cooldown } => {
            let mut backtrace = Backtrace::new(*cooldown);
            ("backtrace".into(), Box::new(move |cases, _| backtrace.write(cases)))
        }
        Kind::Profile { directory, duration, max_files } => {
            let mut profile = Profile::new(directory.clone(), *duration, *max_files);
            ("profile".into(), Box::new(move |cases, abort_at| profile.record(cases, abort_at)))
        }
        Kind::Custom { name } => {
            let action = named.get(name).cloned().ok_or_else(|| {
                Error::new(format_args!(
                    "no action is called {name:?}; register it with Builder::action"
                ))
            })?;
            let perform = move |cases: &[Case], _| {
                action(&cases.iter().map(|case| case.event.clone()).collect::<Vec<_>>());
                Ok(())
            };
            (name.clone(), Box::new(perform))
        }
    }))
}
