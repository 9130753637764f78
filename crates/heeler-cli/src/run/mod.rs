//! `heeler run`: a supervisor for any program.
//!
//! One thread decides, and waits on one [`inbox`]. Whatever can block (the store, our own output,
//! a probe, a diagnosis) is on another. The job's processes belong to a [`guard`].

mod args;
mod beats;
mod ending;
mod evidence;
mod guard;
mod inbox;
mod incidents;
mod job;
mod lock;
mod output;
mod plan;
mod process;
mod record;
mod restart;
mod station;
mod supervisor;
mod sys;
mod terminal;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use heeler::alert::Sink;
use heeler::export::Server;
use heeler::systemd::Notifier;
use heeler::{Builder, Config, EventKind, Secret, Watchdog};

pub use self::args::Args;
pub use self::beats::{BeatArgs, beat};
use self::ending::Ending;
pub use self::ending::OWN_ERROR;
pub use self::guard::{guard, is_guard};
use self::inbox::{Inbox, Message, Postbox};
use self::lock::Turnstile;
use self::output::Output;
use self::plan::Plan;
use self::record::{EventLog, TerminationLog};
use self::restart::Restarts;
use self::station::Station;
use self::supervisor::Supervisor;

/// How long our exit waits for alerts, for a reader that is behind, and for either after a signal.
const ALERT_TIME: Duration = Duration::from_secs(10);
const READER_TIME: Duration = Duration::from_secs(1);
const HURRIED_TIME: Duration = Duration::from_millis(500);

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // All that may wait for a file comes before the inbox, while a signal can still end us.
    let mut plan = Plan::new(&args)?;
    let config = args.config.as_ref().map(Config::from_file).transpose()?.unwrap_or_default();
    // The file's policies are for the library, and may name actions that only their program has.
    let sinks = [config.alerts(), &args.alerts.sinks()?].concat();
    let has_alerts = !sinks.is_empty();
    ensure!(
        has_alerts || !args.alert_output,
        "--alert-output needs --alert, or a --config with alerts"
    );
    let store = args.store.as_deref().map(Secret::resolve).transpose().context("--store")?;
    let secrets = sinks.iter().flat_map(Sink::variables);
    let secrets = secrets.chain(store.iter().chain(config.store()).filter_map(Secret::variable));
    secrets.for_each(|variable| plan.environment.remove(variable));
    let store = store.or_else(|| config.store().cloned());
    ensure!(
        args.lock.is_none() || store.is_some(),
        "--lock needs --store, or a --config with a store"
    );
    let token =
        args.token_file.as_ref().map(|path| Secret::resolve(&format!("@{}", path.display())));
    let token = token.transpose().context("--token-file")?;
    let events = args.events.as_deref().map(EventLog::open).transpose()?;
    let termination_log = TerminationLog::open(args.termination_log.as_deref())?;
    let manager = Notifier::from_env()?;

    let inbox = Inbox::open()?;
    let output = Arc::new(Output::start(&plan.interest, inbox.postbox())?);
    let builder = Watchdog::builder().flush_timeout(HURRIED_TIME);
    let builder = sinks.into_iter().fold(builder, Builder::alert);
    let dog = follow_events(builder, events, &output, inbox.postbox()).start()?;
    let server = args.listen.as_deref().map(|address| listen(address, token, &dog)).transpose()?;

    let station = Station::new(plan, dog, inbox, output, manager);
    let lock = args.lock.as_deref().zip(store.as_ref());
    let turnstile =
        lock.map(|(name, store)| Turnstile::new(name, store, &args, &station)).transpose()?;
    let restarts = Restarts::new(args.restart, args.max_restarts);
    let mut supervisor = Supervisor::new(station, turnstile, restarts)?;

    let ending = supervisor.supervise().unwrap_or_else(|error| {
        let detail = format_args!("did not run: {error:#}");
        Ending::imposed(OWN_ERROR, supervisor.station.emit(EventKind::Failed, detail))
    });
    let status = take_leave(&mut supervisor.station, &ending, termination_log, has_alerts);
    // Dropping these would flush once more, past the limits above.
    std::mem::forget((supervisor, server));
    Ok(ExitCode::from(status))
}

fn listen(address: &str, token: Option<Secret>, dog: &Watchdog) -> anyhow::Result<Server> {
    let builder = token.into_iter().fold(Server::builder(address), |builder, it| builder.token(it));
    builder.start(dog).context("--listen")
}

/// Each callback has its own thread, so a log that blocks cannot delay a stop.
fn follow_events(
    mut builder: Builder,
    events: Option<EventLog>,
    output: &Arc<Output>,
    postbox: &Postbox,
) -> Builder {
    let verdicts = postbox.clone();
    builder = builder.on_event(move |event| match event.kind() {
        EventKind::Stall => verdicts.post(Message::Stall(event.clone())),
        // Our own events belong to no group.
        EventKind::Recovered if event.group().is_some() => verdicts.post(Message::Recovery),
        _ => {}
    });
    let Some(mut log) = events else { return builder };
    let (output, postbox) = (Arc::clone(output), postbox.clone());
    builder.on_event(move |event| {
        let tail = event.kind().is_alarm().then(|| output.tail()).filter(|tail| !tail.is_empty());
        if let Some(complaint) = log.append(event, tail.as_deref()) {
            postbox.offer(Message::Warning(complaint));
        }
    })
}

/// Passes on what is left of the job's output, and of our own reports and alerts. Gives our exit
/// status.
fn take_leave(
    station: &mut Station,
    ending: &Ending,
    log: Option<TerminationLog>,
    has_alerts: bool,
) -> u8 {
    if let Some(Err(error)) = log.map(|mut log| log.write(ending)) {
        station.emit(EventKind::Warning, format_args!("has no termination log: {error}"));
    }
    // A job that ended by itself loses nothing to a slow reader.
    let limit = match station.shutdown {
        Some(_) => Some(HURRIED_TIME / 2),
        None if ending.is_natural => station.plan.max_runtime,
        None => Some(READER_TIME),
    };
    station.wait_for_output(limit.map(|limit| Instant::now() + limit));
    if let bytes @ 1.. = station.output.dropped_bytes() {
        station.emit(EventKind::Warning, format_args!("wrote {bytes} bytes that were dropped"));
    }
    // The job was told that its writes had worked, so only we can say that its result is cut short.
    let is_cut_short =
        ending.status == 0 && station.shutdown.is_none() && station.output.has_spoilt_a_file();
    if is_cut_short {
        station.emit(EventKind::Failed, "succeeded, but some of its stdout could not be written");
    }

    let dog = station.dog.clone();
    let limit = if has_alerts { ALERT_TIME } else { READER_TIME };
    let is_flushed = station.shutdown.is_none()
        && (station.inbox.in_background(move || dog.flush(limit)))
            .is_ok_and(|flushed| station.wait_for(None, || flushed.try_recv().ok()).is_some());
    if !is_flushed {
        station.dog.flush(HURRIED_TIME);
    }
    if is_cut_short { OWN_ERROR } else { ending.status }
}
