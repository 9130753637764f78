//! Starting one run: its guard, its watch, its source of beats, and last of all the job.

use std::sync::Arc;

use heeler::{Evidence, TaskWatch};
use rustix::stdio::stdin;

use crate::run::beats::{Limits, Listener, Pulse};
use crate::run::evidence::{self, Witness};
use crate::run::guard::{Guard, Report, Terms};
use crate::run::inbox::{Message, Postbox, spawn};
use crate::run::lock::Lease;
use crate::run::station::Station;

/// A job that has been started.
pub struct Launched {
    pub guard: Arc<Guard>,
    pub pulse: Pulse,
    pub listener: Option<Listener>,
}

/// After an error, the job has not been started.
pub fn launch(station: &Station, lease: Option<&Lease>) -> anyhow::Result<Launched> {
    let (plan, postbox) = (&station.plan, station.inbox.postbox());
    let pulse = Pulse::default();
    let mut environment = plan.environment.clone();
    if let Some(fence) = lease.and_then(Lease::fence) {
        environment.set("HEELER_FENCE", fence.to_string());
    }
    let beats = plan.beats.as_ref();
    let prepared = beats.map(|(source, limits)| source.prepare(*limits, &pulse, &mut environment));
    let prepared = prepared.transpose()?;
    let [stdout, stderr] = station.output.begin_run(&pulse, &mut environment);

    let guard = Arc::new(Guard::spawn(&plan.command, &environment)?);
    forward_reports(Arc::clone(&guard), postbox.clone())?;
    let mut listener = None;
    if let Some((prepared, (_, limits))) = prepared.zip(beats) {
        let witness = Witness::new(station, &guard, &pulse, plan.stops_on_stall);
        pulse.begin(watch(station, limits, witness)?);
        listener = prepared.listen(pulse.clone(), &guard, postbox)?;
    }
    let terms = Terms {
        kill_after: plan.timing.kill_after,
        deadline: lease.map(Lease::deadline),
        share_group: station.terminal.is_some(),
    };
    let start_job = || guard.start(terms, [stdin(), stdout, stderr]);
    match lease {
        Some(lease) => lease.keep_extending(&guard, postbox, start_job)?,
        None => start_job()?,
    }
    Ok(Launched { guard, pulse, listener })
}

fn forward_reports(guard: Arc<Guard>, postbox: Postbox) -> std::io::Result<()> {
    spawn("heeler-reports", move || {
        loop {
            let report = guard.next_report();
            let is_last = matches!(report, None | Some(Report::Gone));
            postbox.post(Message::Guard(report));
            if is_last {
                break;
            }
        }
    })
}

fn watch(station: &Station, limits: &Limits, witness: Witness) -> heeler::Result<TaskWatch> {
    let shares_output = station.plan.alert_output;
    (station.dog.watch_builder(&station.plan.name))
        .grace(limits.grace)
        .periods(limits.periods)
        .start_grace(limits.start_grace)
        .diagnose_with(evidence::TIME_LIMIT, move || Evidence {
            diagnosis: witness.diagnose(),
            output: shares_output.then(|| witness.output.tail()),
        })
        .task()
}
