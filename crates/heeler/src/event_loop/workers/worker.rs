//! One worker, as the scanner and the diagnosis see it.
//!
//! Only the scanner locks `turns`. Others lock `survey` for an instant, and the scanner merely
//! tries to: without a survey it claims nothing and kills nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use heeler_inspect::{Inspector, thread_cpu_time};

use super::crew::Crew;
use super::measures::{Hooks, Measures};
use super::place::Place;
use super::survey::{self, Suspect};
use super::turns::Turns;
use crate::watch::{Exam, Pulse, Subject, lock};
use crate::{Cause, Diagnosis, Event, EventKind, ThreadId};

/// A starved thread may fail to give its stack now and then. This many failures in a row mean
/// that stacks cannot be read at all.
const BLIND_SURVEYS: u32 = 4;
/// The most threads whose stacks one report gives.
const MAX_LISTED: usize = 6;
/// Tokio's default `event_interval`.
const TASKS_IN_TURN: u32 = 61;
const LONGEST_SECOND_LOOK: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Survey {
    /// The silence that it is about.
    silence: u64,
    suspects: Vec<Suspect>,
    /// How many surveys in a row could place none of their suspects.
    blind: u32,
}

impl Survey {
    fn cpu_then(&self) -> Option<Duration> {
        self.suspects.iter().map(|suspect| suspect.cpu).sum()
    }

    fn cpu_now(&self) -> Option<Duration> {
        self.suspects.iter().map(|suspect| thread_cpu_time(suspect.thread)).sum()
    }

    fn sole_suspect(&self) -> Option<ThreadId> {
        if let [suspect] = self.suspects[..] { Some(suspect.thread) } else { None }
    }
}

/// What was known of a silence before its diagnosis.
struct Belief {
    /// The thread that the scanner has been timing.
    thread: Option<ThreadId>,
    /// Its CPU time at the last survey, if there has been one.
    cpu: Option<Duration>,
}

pub(super) struct Worker {
    crew: Arc<Crew>,
    pub index: usize,
    pub measures: Option<Arc<Measures>>,
    turns: Mutex<Turns>,
    /// Numbers the silences, from 1.
    silence: AtomicU64,
    /// [`Turns::still`] in microseconds, for the diagnosis.
    still: AtomicU64,
    survey: Mutex<Survey>,
    /// The silence in which the last survey found no thread at all, or 0.
    vacant: AtomicU64,
    pub wants_survey: AtomicBool,
}

impl Worker {
    pub fn new(crew: Arc<Crew>, index: usize, measures: Option<Arc<Measures>>) -> Self {
        Self {
            turns: Mutex::new(Turns::new(crew.counters(index), Instant::now(), crew.first_limit)),
            crew,
            index,
            measures,
            silence: AtomicU64::new(1),
            still: AtomicU64::new(0),
            survey: Mutex::default(),
            vacant: AtomicU64::new(0),
            wants_survey: AtomicBool::new(false),
        }
    }

    pub fn hooks(&self) -> Hooks {
        Hooks::new(self.crew.seats.clone(), self.index, self.measures.clone())
    }

    pub fn take_survey(&self, inspector: &mut Inspector) -> Vec<Suspect> {
        let silence = self.silence.load(Relaxed);
        let suspects = survey::suspects(&self.crew, self.index, inspector);
        let is_blind = suspects.iter().map(|one| one.place == Place::Hidden).min() == Some(true);
        let mut survey = Survey { silence, suspects: suspects.clone(), blind: 0 };
        let mut last = lock(&self.survey);
        self.vacant.store(if suspects.is_empty() { silence } else { 0 }, Relaxed);
        survey.blind = if is_blind { last.blind.saturating_add(1) } else { 0 };
        let went_blind = survey.blind == BLIND_SURVEYS;
        std::mem::swap(&mut *last, &mut survey);
        drop(last);
        if went_blind && self.crew.is_current_thread {
            let warning = "without a readable stack, a current-thread Tokio runtime is fully \
                           watched only while its block_on future is under watch_main";
            self.crew.hub.emit(Event::new(EventKind::Warning, "").with_detail(warning));
        }
        suspects
    }

    /// Reads the survey of the present silence, if there is one. It never waits.
    fn surveyed<T>(&self, read: impl FnOnce(&Survey) -> T) -> Option<T> {
        let survey = self.survey.try_lock().ok()?;
        (survey.silence == self.silence.load(Relaxed)).then(|| read(&survey))
    }

    fn ask_for_survey(&self) {
        self.wants_survey.store(true, Relaxed);
        self.crew.wake_attendant();
    }

    /// Whether the silence of a current-thread runtime may go on counting. One that nobody
    /// drives is just as silent as one that is stuck, so no limit may pass without proof.
    fn may_be_driven(&self, turns: &mut Turns) -> bool {
        let crew = &self.crew;
        let found = self.surveyed(|it| (it.suspects.first().map(|one| one.place), it.blind));
        let is_due = match found {
            None => turns.silent() >= crew.first_limit / 4,
            Some((Some(Place::Hidden), ..BLIND_SURVEYS)) => true,
            Some((Some(Place::Hidden), _)) => {
                // Such a guard is usually a local of the `block_on` future, and ends with it.
                turns.is_driven.get_or_insert(crew.watched_from_within);
                turns.still().is_zero()
            }
            Some((place, _)) => {
                turns.is_driven = Some(place.is_some());
                // Entering or leaving `block_on` moves no counter, but it does take CPU time.
                turns.still().is_zero()
            }
        };
        if is_due {
            self.ask_for_survey();
        }
        turns.is_driven.unwrap_or(turns.silent() < crew.first_limit * 4 / 5)
    }

    /// Whether the suspect has slept for long enough that one wait explains the silence.
    fn is_in_one_wait(&self, suspect: Suspect, before: &Belief) -> bool {
        let enough = self.crew.first_limit / 2;
        if before.thread == Some(suspect.thread) {
            let is_still = Duration::from_micros(self.still.load(Relaxed)) >= enough;
            if is_still || before.cpu != suspect.cpu {
                return is_still;
            }
        }
        // The scanner has been timing another thread, or has only just learnt of this one.
        std::thread::sleep(enough.min(LONGEST_SECOND_LOOK));
        suspect.cpu.is_some() && suspect.cpu == thread_cpu_time(suspect.thread)
    }

    /// Words a diagnosis so that it holds for a backlog of short polls as well as for a long one.
    fn hedge(&self, diagnosis: Diagnosis, suspect: Suspect, before: &Belief) -> Diagnosis {
        const EITHER: &str = "it has not returned to its event loop: one long poll, or many short";
        match diagnosis.cause() {
            Cause::Busy | Cause::Starved => {
                let summary = format!("{}; {EITHER}", diagnosis.summary());
                diagnosis.with_summary(summary)
            }
            Cause::Blocked if !self.is_in_one_wait(suspect, before) => diagnosis
                .with_cause(Cause::Unknown)
                .with_summary(format!("running between waits; {EITHER}")),
            _ => diagnosis,
        }
    }

    fn list(&self, suspects: &[Suspect], exam: &mut Exam<'_>) -> Diagnosis {
        let summary = format!(
            "it has not returned to its event loop, and any of {} threads may be running it",
            suspects.len()
        );
        let mut diagnosis = Diagnosis::new(Cause::Unknown, summary);
        for &Suspect { thread, .. } in suspects.iter().take(MAX_LISTED) {
            let title = match self.crew.seats.thread(self.index) == Some(thread) {
                true => format!("candidate thread {thread}, last seen as this worker"),
                false => format!("candidate thread {thread}"),
            };
            let mut candidate = exam.thread(thread);
            candidate.retain_threads(|_| false);
            diagnosis = diagnosis.with_note(title, candidate.details().to_string());
        }
        diagnosis
    }
}

impl Subject for Worker {
    fn pulse(&self) -> Pulse {
        if self.crew.is_disbanded() {
            return Pulse::Gone;
        }
        let mut turns = lock(&self.turns);
        // Read before the counters, which then show the start of any drive that this shows.
        let is_driven = self.crew.seats.is_driven();
        let was_working = is_driven || turns.is_driven == Some(true);
        let mut step = turns.handle_counters(self.crew.counters(self.index), Instant::now());
        if step.pulse != Pulse::Silent {
            step.long_turn.take_if(|_| !was_working);
            self.silence.fetch_add(1, Relaxed);
            self.measures.iter().for_each(|measures| measures.record(&step));
            return step.pulse;
        }
        let of_suspects = self.surveyed(|it| (!it.suspects.is_empty()).then(|| it.cpu_now()));
        let of_seated = || thread_cpu_time(self.crew.seats.thread(self.index)?);
        turns.handle_cpu(of_suspects.flatten().unwrap_or_else(of_seated));
        self.still.store(turns.still().as_micros() as u64, Relaxed);
        if is_driven || self.may_be_driven(&mut turns) {
            return Pulse::Silent;
        }
        turns.forget_silence();
        Pulse::Idle
    }

    fn thread(&self) -> Option<ThreadId> {
        self.surveyed(Survey::sole_suspect).unwrap_or_else(|| self.crew.seats.thread(self.index))
    }

    fn may_be_saturated(&self, limit: Duration) -> bool {
        let turns = lock(&self.turns);
        // Past that silence, some task of the turn has itself taken longer than the limit.
        !self.crew.is_exact() && turns.still() < limit / 2 && turns.silent() < limit * TASKS_IN_TURN
    }

    fn may_kill(&self, limit: Duration) -> bool {
        if self.crew.is_exact() {
            // A worker that waits for a thread of a full blocking pool has not hung.
            let is_vacant = self.vacant.load(Relaxed) == self.silence.load(Relaxed);
            if is_vacant {
                self.ask_for_survey();
            }
            return !is_vacant;
        }
        let turns = lock(&self.turns);
        let verdict = self.surveyed(|survey| {
            // A thread that has run since the survey may have handed its role on.
            let is_fresh = !survey.suspects.is_empty() && survey.cpu_then() == turns.cpu();
            let is_placed = self.crew.seats.is_driven() || survey.blind == 0;
            let is_just_busy = survey.suspects.len() == 1 && turns.still().is_zero();
            (is_fresh && is_placed, is_fresh || is_just_busy)
        });
        let (is_proven, is_settled) = verdict.unwrap_or_default();
        if !is_settled {
            self.ask_for_survey();
        }
        is_proven && turns.still() >= limit
    }

    fn diagnose(&self, exam: &mut Exam<'_>) -> Option<Diagnosis> {
        let before =
            Belief { thread: self.thread(), cpu: self.surveyed(Survey::cpu_then).flatten() };
        let suspects = self.take_survey(exam.inspector());
        Some(match suspects[..] {
            [Suspect { thread, .. }] if self.crew.is_exact() => exam.thread(thread),
            [suspect] => self.hedge(exam.thread(suspect.thread), suspect, &before),
            _ if !exam.is_still_silent() => {
                Diagnosis::new(Cause::Unknown, "unknown: it resumed before its thread was found")
            }
            [] if self.crew.is_current_thread => {
                Diagnosis::new(Cause::Unknown, "unknown: no thread was found running it")
            }
            [] => Diagnosis::new(
                Cause::Starved,
                "no thread is running it: after block_in_place it needs one from the blocking \
                 pool, which may be full",
            ),
            _ => self.list(&suspects, exam),
        })
    }

    fn annotate(&self, event: &mut Event) {
        if event.diagnosis.is_some() {
            event.thread = lock(&self.survey).sole_suspect();
        }
    }
}
