//! The JSON at `/status`, which the page and `heeler status` show.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde_json::{Value, json};

use super::finding::{Pace, find, paces};
use super::measure::{Meaning, meaning};
use super::reading::{Loop, Reading, SUMMARY, breaker_word, natural_order, quantile};
use super::roster::{Census, STATES, rank};
use crate::Event;
use crate::stats::{Histogram, WatchState, WatchStats};
use crate::text::truncate;

pub(super) const MAX_WATCHES: usize = 10_000;
/// Of one incident's stack and notes, or its output.
const MAX_TEXT_BYTES: usize = 16 * 1024;

/// Which watches to list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Selection {
    /// Part of the name.
    pub watch: String,
    pub limit: usize,
}

/// Typed, since there may be thousands.
#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    group: &'a str,
    state: &'static str,
    silent_ms: u64,
    limit_ms: u64,
    misses: u64,
    stalls: u64,
}

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    rest: Value,
    watches: Vec<Row<'a>>,
}

pub(super) fn render(reading: &Reading, selection: &Selection) -> String {
    let Reading { snapshot, health, .. } = reading;
    let mut census = Census::default();
    snapshot.watches.iter().for_each(|watch| census.add(watch.state));
    let (watches, matching) = select(&snapshot.watches, selection);
    let (paces, locks, scanner) = (paces(reading), &snapshot.locks, &snapshot.scanner);
    let program = std::env::current_exe().unwrap_or_default();

    let rest = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "program": program.file_name().unwrap_or_default().to_string_lossy(),
        "pid": std::process::id(),
        "time": timestamp(SystemTime::now()),
        "live": health.is_live(),
        "ready": health.is_ready(),
        "headline": headline(reading, &census),
        "finding": find(&paces, &reading.scanner_lateness.recent),
        "states": BTreeMap::from(STATES.map(|state| (state.as_str(), census.of(state)))),
        "matching": matching,
        "groups": list(&snapshot.groups, |group| json!({
            "name": &*group.name,
            "watches": group.watches,
            "misses": group.misses,
            "stalls": group.stalls,
            "deaths": group.deaths,
        })),
        "window_ms": reading.window.map(millis),
        "loops": list(reading.loops.iter().zip(&paces), |(each, pace)| event_loop(each, pace)),
        "pollers": list(&reading.pollers, |(_, poller)| json!({
            "name": &*poller.name,
            "successes": poller.successes,
            "errors": poller.errors,
            "panics": poller.panics,
            "restarts": poller.restarts,
            "breaker": breaker_word(poller.breaker),
            "standby": poller.standby,
        })),
        "locks": {
            "held": locks.held,
            "waiting": locks.waiting,
            "acquired": locks.acquired,
            "waited": locks.waited,
            "lost": locks.lost,
            "sample": list(&locks.sample, |lock| json!({
                "name": &*lock.name,
                "remaining_ms": millis(lock.remaining),
                "token": lock.token,
            })),
        },
        "alerts": list(&snapshot.alerts, |sink| json!({
            "sink": &*sink.name,
            "sent": sink.sent,
            "failed": sink.failed,
        })),
        "scanner": {
            "lateness": histogram(&reading.scanner_lateness.recent),
            "pauses": scanner.pauses,
            "dropped_events": scanner.dropped_events,
            "failed_actions": scanner.failed_actions,
        },
        "incidents": list(snapshot.recent.iter().rev(), incident),
    });
    serde_json::to_string(&Document { rest, watches }).expect("every key is a string") + "\n"
}

fn list<T>(items: impl IntoIterator<Item = T>, each: impl FnMut(T) -> Value) -> Value {
    items.into_iter().map(each).collect()
}

fn millis(length: Duration) -> u64 {
    length.as_millis() as u64
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

fn headline(reading: &Reading, census: &Census) -> String {
    if reading.health.scanner_silent {
        return "The scanner does not answer".into();
    }
    let of_note =
        STATES[..=rank(WatchState::Starting)].iter().filter(|&&state| census.of(state) > 0);
    let parts: Vec<_> = of_note
        .map(|&state| {
            let word = if state == WatchState::Missed { "overdue" } else { state.as_str() };
            match census.of(state) {
                1 => format!("1 watch is {word}"),
                count => format!("{count} watches are {word}"),
            }
        })
        .collect();
    if !parts.is_empty() {
        parts.join(", ")
    } else if reading.snapshot.locks.waiting > 0 && reading.snapshot.locks.held == 0 {
        "Standing by for a lock".into()
    } else if reading.snapshot.watches.is_empty() {
        "Nothing is being watched".into()
    } else {
        "Nothing is stalled".into()
    }
}

/// The worst of the matching watches, and how many match. Rows move only when their standing does.
fn select<'a>(watches: &'a [WatchStats], selection: &Selection) -> (Vec<Row<'a>>, usize) {
    let matching = watches.iter().filter(|watch| watch.name.contains(&selection.watch));
    let standing = |watch: &WatchStats| {
        (rank(watch.state).min(rank(WatchState::Running)), watch.silent < watch.limit / 2)
    };
    let mut keyed: Vec<_> =
        matching.map(|watch| ((standing(watch), natural_order(&watch.name)), watch)).collect();
    let count = keyed.len();
    if count > selection.limit {
        keyed.select_nth_unstable_by_key(selection.limit, |&(key, _)| key);
        keyed.truncate(selection.limit);
    }
    keyed.sort_by_key(|&(key, _)| key);
    let rows = keyed.into_iter().map(|(_, watch)| Row {
        name: &watch.name,
        group: &watch.group,
        state: watch.state.as_str(),
        silent_ms: millis(watch.silent),
        limit_ms: millis(watch.limit),
        misses: watch.misses,
        stalls: watch.stalls,
    });
    (rows.collect(), count)
}

fn event_loop(each: &Loop, pace: &Pace<'_>) -> Value {
    let histograms = list(&each.measures, |(measure, samples)| {
        let Meaning { aspect, title, help, .. } = meaning(*measure);
        let mut value = histogram(&samples.recent);
        value["measure"] = measure.as_str().into();
        value["aspect"] = json!(aspect);
        value["title"] = title.into();
        value["help"] = help.into();
        value
    });
    json!({
        "name": &*each.name,
        "slow": pace.slow,
        "busy": pace.is_busy(),
        "late": pace.is_late(),
        "histograms": histograms,
    })
}

fn histogram(histogram: &Histogram) -> Value {
    let mut buckets = BTreeMap::<u64, u64>::new();
    for (bound, count) in histogram.buckets() {
        *buckets.entry((bound.as_micros() as u64).next_power_of_two()).or_default() += count;
    }
    let mut value = json!({ "count": histogram.count(), "buckets": Vec::from_iter(buckets) });
    for (name, share) in SUMMARY {
        value[format!("{name}_us")] = (quantile(histogram, share).as_micros() as u64).into();
    }
    value
}

fn incident(event: &Event) -> Value {
    let diagnosis = event.diagnosis();
    json!({
        "time": timestamp(event.time()),
        "event": event.kind().as_str(),
        "alarm": event.kind().is_alarm(),
        "watch": event.watch(),
        "message": clip(event.headline()),
        "cause": diagnosis.map(|diagnosis| diagnosis.cause().as_str()),
        "summary": diagnosis.map(|diagnosis| clip(diagnosis.summary())),
        "last_beat": event.last_beat().map(|place| format!("{}:{}", place.file(), place.line())),
        "stack": diagnosis.map(|diagnosis| clip(diagnosis.details())),
        "output": event.output().map(|output| {
            // The end of a job's output is the part that explains it.
            let excess = output.len().saturating_sub(MAX_TEXT_BYTES);
            &output[truncate(output, excess).len()..]
        }),
    })
}

/// The start of `text`. The rest is never formatted.
fn clip(text: impl fmt::Display) -> String {
    struct Clipped(String);
    impl Write for Clipped {
        fn write_str(&mut self, more: &str) -> fmt::Result {
            let kept = truncate(more, MAX_TEXT_BYTES - self.0.len());
            self.0 += kept;
            if kept.len() == more.len() { Ok(()) } else { Err(fmt::Error) }
        }
    }
    let mut clipped = Clipped(String::new());
    match write!(clipped, "{text}") {
        Ok(()) => clipped.0,
        Err(_) => clipped.0 + "\n... cut here; the report has the rest",
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{crowd, read, watch};
    use super::*;
    use crate::stats::Snapshot;
    use crate::{Cause, Diagnosis, EventKind};

    fn status(snapshot: Snapshot, watch: &str, limit: usize) -> Value {
        let selection = Selection { watch: watch.into(), limit };
        serde_json::from_str(&render(&read(snapshot), &selection)).unwrap()
    }

    fn names(status: &Value) -> Vec<&str> {
        status["watches"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["name"].as_str().unwrap())
            .collect()
    }

    #[test]
    fn a_short_list_starts_with_the_worst() {
        let mut snapshot = crowd("job", 1_000);
        snapshot.watches[700].silent = Duration::from_millis(900);
        snapshot.watches.extend([watch("y", WatchState::Stalled), watch("z", WatchState::Dead)]);
        let all = status(snapshot.clone(), "", 5);
        assert_eq!(names(&all), ["z", "y", "job 700", "job 0", "job 1"]);
        assert_eq!(all["headline"], "1 watch is dead, 1 watch is stalled");
        assert_eq!((&all["matching"], &all["states"]["running"]), (&json!(1_002), &json!(1_000)));

        let some = status(snapshot, "job 99", 2);
        assert_eq!((names(&some), &some["matching"]), (vec!["job 99", "job 990"], &json!(11)));
    }

    #[test]
    fn a_huge_incident_keeps_the_start_of_its_stack_and_the_end_of_its_output() {
        let dump = format!("\n{}", "看门狗".repeat(20)).repeat(1_000);
        let event = Event::new(EventKind::Stall, "job")
            .with_diagnosis(
                Diagnosis::new(Cause::Busy, "busy").with_note("dump", format!("first{dump}")),
            )
            .with_output(format!("{dump}last"));
        let status = status(Snapshot { recent: vec![event], ..Snapshot::default() }, "", 0);
        let [stack, output] =
            ["stack", "output"].map(|key| status["incidents"][0][key].as_str().unwrap());
        assert!(stack.contains("first") && stack.ends_with("the report has the rest"));
        assert!(output.ends_with("狗last"));
        assert!(stack.len().max(output.len()) < MAX_TEXT_BYTES + 100);
    }
}
