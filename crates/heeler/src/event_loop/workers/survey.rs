//! Works out which threads a silent worker may be on.

use std::collections::HashSet;
use std::time::Duration;

use heeler_inspect::{Frame, Inspector, own_threads, thread_cpu_time};

use super::crew::Crew;
use super::place::Place;
use crate::ThreadId;

/// How long a roll call may keep a worker that is in good health.
pub(super) const BRIEF_HOLD: Duration = Duration::from_millis(2);

/// A thread that may be the worker.
#[derive(Clone, Copy)]
pub(super) struct Suspect {
    pub thread: ThreadId,
    /// From before its stack was looked at. While it stays the same, so does the stack.
    pub cpu: Option<Duration>,
    pub place: Place,
}

impl Suspect {
    /// A thread that needs no look.
    pub fn certain(thread: ThreadId) -> Self {
        Self { thread, cpu: thread_cpu_time(thread), place: Place::Polling }
    }

    fn inspect(thread: ThreadId, crew: &Crew, inspector: &mut Inspector) -> Self {
        let cpu = thread_cpu_time(thread);
        let stack = inspector.stack(thread).unwrap_or_default();
        let functions: Vec<_> = stack.iter().filter_map(Frame::function).collect();
        Self { thread, cpu, place: Place::of(&functions, crew.is_current_thread) }
    }

    fn may_be_working(&self) -> bool {
        matches!(self.place, Place::Polling | Place::Hidden)
    }
}

/// The suspects, with the thread last seen as this worker first if it is among them.
pub(super) fn suspects(crew: &Crew, index: usize, inspector: &mut Inspector) -> Vec<Suspect> {
    if !crew.is_current_thread {
        return in_pool(crew, index, inspector);
    }
    let Some(seated) = crew.seats.thread(index) else { return Vec::new() };
    if crew.seats.is_driven() {
        return vec![Suspect::certain(seated)];
    }
    // Whichever thread drives the runtime next will run this and sign in.
    crew.seats.call_roll(&crew.handle, 1, Duration::ZERO);
    let has_ended = !own_threads().is_empty() && thread_cpu_time(seated).is_none();
    let suspect = (!has_ended).then(|| Suspect::inspect(seated, crew, inspector));
    suspect.into_iter().filter(Suspect::may_be_working).collect()
}

/// Workers are threads of the blocking pool, and any of those can be handed a worker's role.
fn in_pool(crew: &Crew, index: usize, inspector: &mut Inspector) -> Vec<Suspect> {
    let seats = &crew.seats;
    // Another worker may by now be on the thread where this one was last seen.
    let all_answered = seats.call_roll(&crew.handle, seats.len() - 1, BRIEF_HOLD);
    let (seated, pool) = (seats.thread(index), pool_threads(crew));
    let (others, mut likely): (Vec<_>, Vec<_>) =
        pool.iter().partition(|&&thread| seats.seats(thread) && Some(thread) != seated);
    // The last sighting is all there is where the platform does not list threads.
    if pool.is_empty() || (all_answered && likely.len() == 1 && likely.first() == seated.as_ref()) {
        return seated.map(Suspect::certain).into_iter().collect();
    }
    likely.sort_by_key(|&thread| Some(thread) != seated);
    let mut working = |threads: Vec<ThreadId>| -> Vec<_> {
        let looks = threads.into_iter().map(|thread| Suspect::inspect(thread, crew, inspector));
        looks.filter(Suspect::may_be_working).collect()
    };
    let likely = working(likely);
    if likely.is_empty() && !all_answered { working(others) } else { likely }
}

/// The threads that may belong to this runtime: those named like its workers.
fn pool_threads(crew: &Crew) -> Vec<ThreadId> {
    let seated = (0..crew.seats.len()).filter_map(|index| crew.seats.thread(index));
    let stems: HashSet<_> = seated.filter_map(name_stem).collect();
    let foreigners = crew.seats.foreigners();
    let mut threads = own_threads();
    threads.retain(|thread| {
        // Names tell nothing unless the known workers share one.
        let is_alike = |stem: String| match stems.len() {
            1 => stems.contains(&stem),
            _ => !stem.starts_with("heeler") || stems.contains(&stem),
        };
        !foreigners.contains(thread) && name_stem(*thread).is_some_and(is_alike)
    });
    threads
}

/// The letters of a thread's name, which leaves out any serial number.
fn name_stem(thread: ThreadId) -> Option<String> {
    let name = std::fs::read(format!("/proc/self/task/{thread}/comm")).ok()?;
    Some(name.into_iter().filter(u8::is_ascii_alphabetic).map(char::from).collect())
}
