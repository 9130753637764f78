//! A thread for each watched runtime, which does what the scanner may not: it spawns tasks, reads
//! `/proc` and looks at stacks. It sleeps unless a survey is wanted or statistics are on.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use heeler_inspect::{Inspector, Sample};

use super::crew::Crew;
use super::survey::BRIEF_HOLD;
use super::turns::Counters;
use super::worker::Worker;
use crate::{Result, ThreadId, watch};

const SAMPLING_WINDOW: Duration = Duration::from_millis(500);
/// Idle workers answer the first roll call within microseconds. Busy ones may take longer than
/// they should be kept waiting, so they get several short calls.
const FIRST_CALLS: usize = 10;

/// Starts the thread, and returns once it has looked for the workers.
pub(super) fn spawn(crew: Arc<Crew>, workers: Vec<Arc<Worker>>) -> Result<()> {
    let (ready, is_ready) = mpsc::sync_channel::<()>(0);
    watch::spawn("tokio", move || {
        crew.attendant.get_or_init(thread::current);
        find_workers(&crew);
        drop(ready);
        attend(&crew, &workers);
    })?;
    let _ = is_ready.recv();
    Ok(())
}

fn find_workers(crew: &Crew) {
    let seats = &crew.seats;
    if crew.is_current_thread {
        seats.call_roll(&crew.handle, 1, Duration::ZERO);
        return;
    }
    // A worker that is making the watches has signed in, and cannot run a task just now.
    let available = seats.len() - usize::from(crew.watched_from_within);
    for _ in 0..FIRST_CALLS {
        if crew.is_disbanded() || (0..seats.len()).all(|index| seats.thread(index).is_some()) {
            return;
        }
        let started = Instant::now();
        seats.call_roll(&crew.handle, available, BRIEF_HOLD * 2);
        if (0..seats.len()).any(|index| seats.thread(index).is_none()) {
            thread::sleep((BRIEF_HOLD * 3).saturating_sub(started.elapsed()));
        }
    }
}

fn attend(crew: &Crew, workers: &[Arc<Worker>]) {
    let mut inspector = Inspector::new();
    let mut windows = vec![None; workers.len()];
    let records = workers.iter().any(|worker| worker.measures.is_some());
    let mut next_sample = records.then(Instant::now);
    let mut next_survey = Instant::now();
    while !crew.is_disbanded() {
        let now = Instant::now();
        if next_sample.is_some_and(|due| due <= now) {
            sample(crew, workers, &mut windows);
            next_sample = Some(now + SAMPLING_WINDOW);
        }
        let mut wanting = workers.iter().filter(|worker| worker.wants_survey.load(Relaxed));
        let is_wanted = wanting.clone().next().is_some();
        if is_wanted && next_survey <= now {
            let found = wanting.by_ref().map(|worker| {
                worker.wants_survey.store(false, Relaxed);
                worker.take_survey(&mut inspector).len()
            });
            // A lone driver is checked often, as it may leave `block_on` at any moment.
            let share = if found.sum::<usize>() == 1 && crew.is_current_thread { 10 } else { 2 };
            next_survey = Instant::now() + crew.first_limit / share;
            continue;
        }
        match next_sample.into_iter().chain(is_wanted.then_some(next_survey)).min() {
            Some(due) => thread::park_timeout(due.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}

/// The start of a sampling window.
#[derive(Clone, Copy)]
struct Window {
    thread: ThreadId,
    sample: Sample,
    counters: Counters,
}

fn sample(crew: &Crew, workers: &[Arc<Worker>], windows: &mut [Option<Window>]) {
    let mut has_moved = false;
    for (worker, window) in workers.iter().zip(windows) {
        let (thread, counters) = (crew.seats.thread(worker.index), crew.counters(worker.index));
        if counters.is_parked() && window.is_some_and(|open| open.counters == counters) {
            continue;
        }
        let next = thread.and_then(|thread| {
            Sample::take(thread).map(|sample| Window { thread, sample, counters })
        });
        match (std::mem::replace(window, next), next, &worker.measures) {
            (Some(start), Some(end), Some(measures)) if start.thread == end.thread => {
                let has_worked = start.counters != end.counters;
                if has_worked && start.sample.cpu_time() == end.sample.cpu_time() {
                    has_moved = true;
                } else if has_worked || crew.seats.is_driven() {
                    measures.record_waits(&start.sample, &end.sample);
                }
            }
            (Some(_), None, _) => has_moved = true,
            _ => has_moved |= thread.is_none(),
        }
    }
    if has_moved {
        crew.seats.call_roll(&crew.handle, workers.len(), BRIEF_HOLD);
    }
}
