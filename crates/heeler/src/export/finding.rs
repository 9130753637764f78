//! Tells uneven work from a starved host, in plain words.
//!
//! Long turns are the application's doing and late wake-ups the system's. A starved host stretches
//! turns as well, so lateness is judged first.

use std::collections::HashSet;
use std::time::Duration;

use serde::Serialize;

use super::measure::{Aspect, meaning};
use super::reading::{Loop, Reading, Samples, quantile};
use crate::stats::{Histogram, LoopMeasure, WatchState};
use crate::text::Brief;

/// A thread is late when one wake-up in ten is this late. It is above the timer's own grain.
const LATE: Duration = Duration::from_millis(if cfg!(windows) { 20 } else { 3 });
/// A scanner this late shows a starved host by itself. Under a CPU quota the workers' waits are
/// few and long, and vanish in their means.
const VERY_LATE: Duration = Duration::from_millis(if cfg!(windows) { 40 } else { 20 });
/// Fewer wake-ups than this show nothing either way.
const ENOUGH_WAKES: u64 = 10;
/// One turn this long makes a loop slow.
const SLOW_ONCE: Duration = Duration::from_millis(100);
/// So does one turn in a hundred of this length.
const SLOW_OFTEN: Duration = Duration::from_millis(10);
/// Where only the long turns are counted, so does this much of them.
const SLOW_IN_ALL: Duration = Duration::from_secs(1);
/// A worker is busy when it goes this long without running out of work.
const BUSY: Duration = Duration::from_secs(1);
const NAMED: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Starved,
    Uneven,
    Slow,
    Contended,
    Busy,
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
#[derive(Default)]
pub(super) struct Pace<'a> {
    name: &'a str,
    /// A turn that is still going on has left no sample.
    stuck: bool,
    longest_turn: Duration,
    pub slow: bool,
    longest_stretch: Duration,
    lateness: Option<Duration>,
}

impl Pace<'_> {
    pub fn is_late(&self) -> bool {
        self.lateness.is_some_and(|lateness| lateness >= LATE)
    }

    /// A long turn is a long stretch too, and says nothing about load.
    pub fn is_busy(&self) -> bool {
        self.longest_stretch >= BUSY && !self.slow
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
    let mut pace = Pace { name: &each.name, stuck, slow: stuck, ..Pace::default() };
    for (measure, Samples { recent, .. }) in &each.measures {
        match meaning(*measure).aspect {
            Aspect::Turns => {
                pace.longest_turn = pace.longest_turn.max(recent.max());
                pace.slow |= recent.max() >= SLOW_ONCE
                    || match measure {
                        LoopMeasure::LongTurn => recent.sum() >= SLOW_IN_ALL,
                        _ => quantile(recent, 0.99) >= SLOW_OFTEN,
                    };
            }
            Aspect::Load => pace.longest_stretch = pace.longest_stretch.max(recent.max()),
            Aspect::Lateness => pace.lateness = pace.lateness.max(lateness(recent)),
        }
    }
    pace
}

pub(super) fn find(paces: &[Pace<'_>], scanner: &Histogram) -> Finding {
    let those = |flag: fn(&Pace<'_>) -> bool| -> Vec<_> {
        paces.iter().filter(|pace| flag(pace)).collect()
    };
    let (slow, late) = (those(|pace| pace.slow), those(|pace| pace.is_late()));
    let busy = those(|pace| pace.is_busy());

    let (kind, title, text) = if let Some((who, least)) = starvation(paces, scanner) {
        let text = format!(
            "{who} late, one time in ten by {} or more. The process is not getting the CPU it \
             asks for: look at CPU limits, throttling and other work on the host.",
            Brief(least)
        );
        (Kind::Starved, "Starved host", text)
    } else if !slow.is_empty() {
        slowness(&slow, paces.len() - slow.len())
    } else if !late.is_empty() {
        let text = format!(
            "{} waking late while other threads are on time. Look for other work on the same core.",
            subject(&late)
        );
        (Kind::Contended, "A contended core", text)
    } else if let Some(longest) = busy.iter().map(|pace| pace.longest_stretch).max() {
        let text = format!(
            "{} busy for up to {} without running out of work. Look at the load.",
            subject(&busy),
            Brief(longest)
        );
        (Kind::Busy, "Little slack", text)
    } else if paces.is_empty() {
        let text = "No event loop records histograms, and nothing points to a starved host.";
        (Kind::Unknown, "No loop statistics", text.to_owned())
    } else {
        (Kind::Even, "On time", "No loop has had slow turns or late wake-ups lately.".to_owned())
    };
    Finding { kind, title, text }
}

/// Who shows that the host is starved, and how late they wake.
fn starvation(paces: &[Pace<'_>], scanner: &Histogram) -> Option<(&'static str, Duration)> {
    const SCANNER: &str = "The watchdog's own thread wakes";
    let mut witnesses: Vec<_> = paces.iter().filter_map(|pace| pace.lateness).collect();
    let who = if witnesses.is_empty() { SCANNER } else { "Every loop that has work wakes" };
    // One late loop proves little about the host, so the scanner gives a second opinion.
    if witnesses.len() < 2 {
        witnesses.extend(lateness(scanner));
    }
    let of_all = witnesses.into_iter().min().filter(|&least| least >= LATE);
    let of_scanner = lateness(scanner).filter(|&late| late >= VERY_LATE);
    of_all.map(|least| (who, least)).or(of_scanner.map(|late| (SCANNER, late)))
}

fn slowness(slow: &[&Pace<'_>], others: usize) -> (Kind, &'static str, String) {
    let longest = Brief(slow.iter().map(|pace| pace.longest_turn).max().unwrap_or_default());
    let symptom = match slow.iter().all(|pace| pace.stuck) {
        true => format!("{} stuck in one turn", subject(slow)),
        false => format!("{} slow, with turns of up to {longest}", subject(slow)),
    };
    if others == 0 {
        let advice = "Nothing points to the host: look for too much work, or a blocking call.";
        return (Kind::Slow, "Slow turns", format!("{symptom}. {advice}"));
    }
    let others = if others == 1 { "loop keeps".into() } else { format!("{others} loops keep") };
    let advice = "Look for a blocking call or one heavy task, not at the host.";
    (Kind::Uneven, "Uneven work", format!("{symptom}, while the other {others} up. {advice}"))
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
    fn tokios_measures_are_read_for_what_they_are() {
        use LoopMeasure::*;
        let hiccups: Samples = &[(20_000, 5)];
        let throttled: Samples = &[(100, 800), (60_000, 200)];
        for (measure, samples, scanner, kind) in [
            (LongTurn, hiccups, QUICK, Kind::Even),
            (LongTurn, &[(20_000, 50)], QUICK, Kind::Uneven),
            (LongTurn, &[(400_000, 1)], QUICK, Kind::Uneven),
            (LongTurn, &[(60_000, 200)], throttled, Kind::Starved),
            (BusyStretch, OFTEN_LONG, QUICK, Kind::Even),
            (BusyStretch, &[(3_000_000, 1)], QUICK, Kind::Busy),
            (MeanBusyStretch, &[(3_000_000, 1)], QUICK, Kind::Busy),
            (RunQueueWait, OFTEN_LONG, QUICK, Kind::Contended),
        ] {
            let mut snapshot = workers(&[(NONE, QUICK); 3]);
            snapshot.loops[0].histograms = vec![(measure, histogram(samples))];
            assert_eq!(judge(snapshot, scanner).kind, kind, "{measure:?} {samples:?}");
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
