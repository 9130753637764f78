//! What a thread's stack says about its part in a Tokio runtime.

/// Where a thread is, with respect to one flavour of scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// In the scheduler and not parked: a worker, or a former one inside `block_in_place`.
    Polling,
    Parked,
    /// Outside the scheduler, or seen to have given up its role.
    Elsewhere,
    /// The stack is missing, has no names, or stops short of the frames that would tell.
    Hidden,
}

/// Frames that lie outside any scheduler, so that a stack with one has not been cut short.
const OUTERMOST: [&str; 4] =
    ["blocking::pool", "__rust_begin_short_backtrace", "thread_start", "lang_start"];

impl Place {
    /// Most of Tokio is generic and may be inlined, so this rests on whole modules, and on
    /// functions that are too large for that or are called through a table.
    pub fn of(functions: &[&str], is_current_thread: bool) -> Self {
        let has = |parts: &[&str]| {
            functions.iter().any(|name| parts.iter().all(|part| name.contains(part)))
        };
        let on_multi_thread = has(&["tokio::", "multi_thread::worker"]);
        let (scheduler, in_scheduler) = if is_current_thread {
            let is_other_work = on_multi_thread || has(&["tokio::", "blocking::pool"]);
            let in_task = !is_other_work && has(&["tokio::runtime::task::"]);
            ("current_thread::", in_task || has(&["tokio::", "current_thread::"]))
        } else {
            ("multi_thread::", on_multi_thread)
        };
        // A runtime may run inside another's `block_in_place`, but not the other way round.
        let gave_up_role = !is_current_thread
            && (has(&["tokio::", "::block_in_place"]) || has(&["tokio::", "::exit_runtime"]));
        if !in_scheduler {
            let is_whole = OUTERMOST.iter().any(|name| has(&[name]));
            if is_whole { Self::Elsewhere } else { Self::Hidden }
        } else if gave_up_role {
            Self::Elsewhere
        } else if has(&["tokio::", scheduler, "::park"]) {
            Self::Parked
        } else {
            Self::Polling
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POOL: &str = "tokio::runtime::blocking::pool::Inner::run";
    const WORKER: &str = "tokio::runtime::scheduler::multi_thread::worker::run";
    const PARK: &str = "<tokio::runtime::scheduler::multi_thread::worker::Context>::park_internal";
    const IN_PLACE: &str = "tokio::runtime::context::runtime_mt::exit_runtime";
    const TASK: &str = "tokio::runtime::task::raw::poll";
    const DRIVER: &str = "tokio::runtime::scheduler::current_thread::CoreGuard::block_on";
    const MAIN: &str = "std::rt::lang_start_internal";

    #[test]
    fn threads_of_a_multi_thread_runtime() {
        let place = |functions: &[&str]| Place::of(functions, false);
        assert_eq!(place(&["std::thread::park", TASK, WORKER, POOL]), Place::Polling);
        assert_eq!(place(&[PARK, WORKER, POOL]), Place::Parked);
        assert_eq!(place(&["shop::save", IN_PLACE, TASK, WORKER, POOL]), Place::Elsewhere);
        assert_eq!(place(&["shop::save", TASK, POOL]), Place::Elsewhere);
        assert_eq!(place(&["shop::recurse"; 512]), Place::Hidden);
        assert_eq!(place(&["clock_nanosleep", "clone3"]), Place::Hidden);
    }

    #[test]
    fn the_driver_of_a_current_thread_runtime() {
        let place = |functions: &[&str]| Place::of(functions, true);
        assert_eq!(place(&["shop::save", DRIVER, MAIN]), Place::Polling);
        assert_eq!(place(&["shop::save", TASK, "shop::main", MAIN]), Place::Polling);
        assert_eq!(place(&["shop::save", "shop::main", MAIN]), Place::Elsewhere);
        assert_eq!(place(&["shop::save", TASK, WORKER, POOL]), Place::Elsewhere);
    }
}
