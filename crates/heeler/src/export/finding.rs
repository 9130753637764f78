//! Tells uneven work from a starved host, in plain words.
//!
//! Long turns are the application's doing and late wake-ups the system's. A starved host stretches
//! turns as well, so lateness is judged first.

use std::collections::HashSet;
use std::time::Duration;

use serde::Serialize;

use super::reading::{Loop, Reading, quantile};
use crate::stats::{Histogram, WatchState};
use crate::text::Brief;

/// A thread is late when one wake-up in ten is this late. It is above the timer's own grain.
const LATE: Duration = Duration::from_millis(if cfg!(windows) { 20 } else { 3 });
/// Fewer wake-ups than this show nothing either way.
const ENOUGH_WAKES: u64 = 10;
/// A loop is slow when one turn in a hundred takes this long, or any takes ten times as long.
const SLOW: Duration = Duration::from_millis(10);
const NAMED: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Starved,
    Uneven,
    Slow,
    Contended,
    Even,
    Unknown,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub kind: Kind,
    pub title: &'static str,
    pub text: String,
}

/// What one loop's recent samples show.
pub(super) struct Pace<'a> {
    name: &'a str,
    /// A turn that is still going on has left no sample.
    stuck: bool,
    longest_turn: Duration,
    pub slow: bool,
    lateness: Option<Duration>,
}

impl Pace<'_> {
    pub fn is_late(&self) -> bool {
        self.lateness.is_some_and(|lateness| lateness >= LATE)
    }
}

fn lateness(wakes: &Histogram) -> Option<Duration> {
    (wakes.count() >= ENOUGH_WAKES).then(|| quantile(wakes, 0.9))
}

/// One for each of the reading's loops.
pub(super) fn paces(reading: &Reading) -> Vec<Pace<'_>> {
    let watches = reading.snapshot.watches.iter();
    let stuck =
        watches.filter(|watch| matches!(watch.state, WatchState::Missed | WatchState::Stalled));
    let stuck: HashSet<_> = stuck.map(|watch| &watch.name).collect();
    reading.loops.iter().map(|each| pace(each, stuck.contains(&each.name))).collect()
}

fn pace(each: &Loop, stuck: bool) -> Pace<'_> {
    let mut pace =
        Pace { name: &each.name, stuck, longest_turn: Duration::ZERO, slow: stuck, lateness: None };
    for (measure, samples) in &each.measures {
        if measure.is_lateness() {
            pace.lateness = pace.lateness.max(lateness(&samples.recent));
        } else {
            pace.longest_turn = pace.longest_turn.max(samples.recent.max());
            pace.slow |= quantile(&samples.recent, 0.99) >= SLOW || pace.longest_turn >= 10 * SLOW;
        }
    }
    pace
}

pub(super) fn find(paces: &[Pace<'_>], scanner: &Histogram) -> Finding {
    let mut witnesses: Vec<_> = paces.iter().filter_map(|pace| pace.lateness).collect();
    let who = match witnesses.len() {
        0 => "The watchdog's own thread wakes",
        _ => "Every loop with wake-ups to measure wakes",
    };
    // One late loop proves little about the host, so the scanner gives a second opinion.
    if witnesses.len() < 2 {
        witnesses.extend(lateness(scanner));
    }
    let slow: Vec<_> = paces.iter().filter(|pace| pace.slow).collect();
    let late: Vec<_> = paces.iter().filter(|pace| pace.is_late()).collect();

    let (kind, title, text) = if let Some(&least) =
        witnesses.iter().min().filter(|&&least| least >= LATE)
    {
        let text = format!(
            "{who} late, one time in ten by {} or more. The process is not getting the CPU it \
             asks for: look at CPU limits, throttling and other work on the host.",
            Brief(least)
        );
        (Kind::Starved, "Starved host", text)
    } else if !slow.is_empty() {
        let longest = Brief(slow.iter().map(|pace| pace.longest_turn).max().unwrap_or_default());
        let symptom = match slow.iter().all(|pace| pace.stuck) {
            true => "stuck in one turn".to_owned(),
            false => format!("slow, with turns of up to {longest}"),
        };
        let subject = subject(&slow);
        match paces.len() - slow.len() {
            0 => {
                let text = format!(
                    "{subject} {symptom}. Nothing points to the host: look for too much work, or a blocking call."
                );
                (Kind::Slow, "Slow turns", text)
            }
            rest => {
                let others =
                    if rest == 1 { "loop keeps".into() } else { format!("{rest} loops keep") };
                let text = format!(
                    "{subject} {symptom}, while the other {others} up. Look for a blocking call or one heavy task, not at the host."
                );
                (Kind::Uneven, "Uneven work", text)
            }
        }
    } else if !late.is_empty() {
        let text = format!(
            "{} waking late while other threads are on time. Look for other work on the same core.",
            subject(&late)
        );
        (Kind::Contended, "A contended core", text)
    } else if paces.is_empty() {
        let text = "No event loop records histograms, and nothing points to a starved host.";
        (Kind::Unknown, "No loop statistics", text.to_owned())
    } else {
        (Kind::Even, "Keeping up", "No loop has had long turns or late wake-ups lately.".to_owned())
    };
    Finding { kind, title, text }
}

/// `a is`, `a and b are`, or `a, b, c and 2 more are`.
fn subject(paces: &[&Pace<'_>]) -> String {
    let mut names: Vec<_> = paces.iter().take(NAMED).map(|pace| pace.name.to_owned()).collect();
    if paces.len() > NAMED {
        names.push(format!("{} more", paces.len() - NAMED));
    }
    let last = names.pop().unwrap_or_default();
    if names.is_empty() {
        format!("{last} is")
    } else {
        format!("{} and {last} are", names.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{event_loop, histogram, loops, read};
    use super::*;
    use crate::stats::Snapshot;

    type Samples = &'static [(u64, u64)];
    const QUICK: Samples = &[(100, 1_000)];
    const ONE_LONG: Samples = &[(100, 1_000), (400_000, 1)];
    const OFTEN_LONG: Samples = &[(100, 800), (16_000, 200)];
    const NONE: Samples = &[];

    fn workers(each: &[(Samples, Samples)]) -> Snapshot {
        let named = each.iter().enumerate();
        loops(
            named.map(|(index, (turns, wakes))| {
                event_loop(&format!("worker_{index}"), turns, wakes)
            }),
        )
    }

    fn judge(snapshot: Snapshot, scanner: Samples) -> Finding {
        find(&paces(&read(snapshot)), &histogram(scanner))
    }

    #[test]
    fn each_situation_gets_its_own_verdict() {
        let fine = (QUICK, QUICK);
        for (each, scanner, kind, start) in [
            (&[fine, fine][..], QUICK, Kind::Even, "No loop has"),
            (&[fine, (QUICK, ONE_LONG)], QUICK, Kind::Even, "No loop has"),
            (
                &[fine, (ONE_LONG, QUICK), fine],
                QUICK,
                Kind::Uneven,
                "worker_1 is slow, with turns of up to 400ms, while the other 2 loops keep up",
            ),
            (
                &[(OFTEN_LONG, QUICK); 5],
                QUICK,
                Kind::Slow,
                "worker_0, worker_1, worker_2 and 2 more are",
            ),
            (&[(QUICK, OFTEN_LONG); 2], QUICK, Kind::Starved, "Every loop"),
            (
                &[(ONE_LONG, OFTEN_LONG), (QUICK, OFTEN_LONG), (NONE, NONE)],
                QUICK,
                Kind::Starved,
                "Every",
            ),
            (&[fine, (QUICK, OFTEN_LONG)], QUICK, Kind::Contended, "worker_1 is waking late"),
            (&[(QUICK, OFTEN_LONG)], QUICK, Kind::Contended, "worker_0 is waking late"),
            (&[(QUICK, OFTEN_LONG)], OFTEN_LONG, Kind::Starved, "Every loop"),
            (&[], OFTEN_LONG, Kind::Starved, "The watchdog's own thread wakes late"),
            (&[], &[(50_000, 2)], Kind::Unknown, "No event loop"),
        ] {
            let finding = judge(workers(each), scanner);
            assert!(
                finding.kind == kind && finding.text.starts_with(start),
                "{each:?}: {finding:?}"
            );
        }
    }

    #[test]
    fn a_loop_that_is_still_stuck_counts_without_a_sample() {
        let mut snapshot = workers(&[(QUICK, QUICK); 2]);
        snapshot.watches[0].state = WatchState::Stalled;
        let text = judge(snapshot, QUICK).text;
        assert!(
            text.starts_with("worker_0 is stuck in one turn, while the other loop keeps up"),
            "{text}"
        );
    }
}
