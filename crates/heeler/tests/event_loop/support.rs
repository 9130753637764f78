use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use heeler::event_loop::TokioWatch;
use heeler::stats::{Histogram, LoopMeasure};
use heeler::{Config, Event, EventKind, Log, Policy, ThreadId, Watchdog};
use rustix::process::Signal;
use testkit::child::{Process, role};
use testkit::events::Collected;
use testkit::{PATIENCE, ms, wait_for};
use tokio::runtime::{Builder, Handle, Runtime};

/// Long enough that a loaded machine does not reach it by itself.
pub const MISS: Duration = ms(500);

pub fn policy() -> Policy {
    Policy::default().miss(MISS).stall(MISS * 2)
}

/// A watchdog that records histograms, and whose events are kept.
pub struct Kennel {
    pub dog: Watchdog,
    events: Collected<Event>,
}

impl Kennel {
    pub fn new() -> Self {
        Self::with(Config::default().workers(policy()).main_thread(policy()).loop_stats(true))
    }

    /// Its workers are killed after a second.
    pub fn deadly() -> Self {
        Self::with(Config::default().workers(policy().kill(MISS * 2)).loop_stats(true))
    }

    pub fn with(config: Config) -> Self {
        let (events, keep) = Collected::with_callback();
        // A child's reports are what its parent reads.
        let log = if role().is_some() { Log::Stderr } else { Log::Off };
        let builder = Watchdog::builder().config(config).log(log).flush_timeout(PATIENCE / 2);
        Self { dog: builder.on_event(keep).start().unwrap(), events }
    }

    /// Every event so far, but for pauses, which a loaded machine causes.
    pub fn events(&self) -> Vec<Event> {
        self.dog.flush(PATIENCE);
        self.events.filter(|event| event.kind() != EventKind::Paused)
    }

    #[track_caller]
    pub fn wait_for(&self, kind: EventKind, watch: &str) -> Event {
        wait_for(&format!("a {kind} of {watch}"), || {
            self.events().into_iter().find(|event| event.kind() == kind && event.watch() == watch)
        })
    }

    #[track_caller]
    pub fn assert_quiet(&self) {
        let reports: Vec<_> = self.events().iter().map(Event::to_string).collect();
        assert!(reports.is_empty(), "{}", reports.join("\n"));
    }

    pub fn watches(&self) -> Vec<String> {
        let watches = self.dog.snapshot().watches;
        let mut names: Vec<_> = watches.iter().map(|watch| watch.name.to_string()).collect();
        names.sort();
        names
    }

    #[track_caller]
    pub fn histogram(&self, watch: &str, measure: LoopMeasure) -> Histogram {
        let stats = self.dog.snapshot().loops.into_iter().find(|stats| &*stats.name == watch);
        stats.unwrap().histograms.into_iter().find(|(kind, _)| *kind == measure).unwrap().1
    }

    pub fn runtime(&self, form: Form, mut builder: Builder) -> (Runtime, TokioWatch) {
        match form {
            Form::Built => self.dog.build_tokio(&mut builder).unwrap().into_parts(),
            Form::Handle => {
                let runtime = builder.build().unwrap();
                let watch = self.dog.watch_tokio(runtime.handle()).unwrap();
                (runtime, watch)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Handle,
    Built,
}

/// Makes a test of each form out of each function.
macro_rules! in_both_forms {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn on_a_handle() {
                super::$test(crate::support::Form::Handle);
            }

            #[test]
            fn on_a_builder() {
                super::$test(crate::support::Form::Built);
            }
        }
    )*};
}
pub(crate) use in_both_forms;

/// Its threads have a name of their own, so that tests in one process do not meet.
pub fn multi_thread(workers: usize) -> Builder {
    static RUNTIMES: AtomicU64 = AtomicU64::new(0);
    let number = RUNTIMES.fetch_add(1, SeqCst).to_string();
    let name: String = number.bytes().map(|digit| char::from(digit - b'0' + b'a')).collect();
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(workers).thread_name(format!("pool-{name}")).enable_all();
    builder
}

pub fn current_thread() -> Builder {
    let mut builder = Builder::new_current_thread();
    builder.enable_all();
    builder
}

/// A place where one thread gets stuck until the test lets it go.
///
/// It is a read, because the report of a wait on a lock takes the stack of every other thread too.
#[derive(Clone)]
pub struct Trap(Arc<TrapState>);

struct TrapState {
    caught: OnceLock<(ThreadId, Option<usize>)>,
    inside: UnixStream,
    outside: UnixStream,
}

impl Default for Trap {
    fn default() -> Self {
        let (inside, outside) = UnixStream::pair().unwrap();
        inside.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(Arc::new(TrapState { caught: OnceLock::new(), inside, outside }))
    }
}

impl Trap {
    #[inline(never)]
    pub fn block_in_trap(&self) {
        self.0.caught.set((ThreadId::current(), tokio::runtime::worker_index())).unwrap();
        let _ = (&self.0.inside).read(&mut [0]);
    }

    /// A task that blocks in the trap at its first poll.
    pub fn task(&self) -> impl Future<Output = ()> + use<> {
        let trap = self.clone();
        async move { trap.block_in_trap() }
    }

    fn caught(&self) -> (ThreadId, Option<usize>) {
        wait_for("a thread in the trap", || self.0.caught.get().copied())
    }

    pub fn thread(&self) -> ThreadId {
        self.caught().0
    }

    /// The name of the watch on the worker that is caught.
    pub fn worker(&self) -> String {
        format!("worker_{}", self.caught().1.unwrap())
    }

    pub fn open(&self) {
        (&self.0.outside).write_all(&[0]).unwrap();
    }

    #[track_caller]
    pub fn assert_is_in(&self, event: &Event) {
        assert_eq!(event.thread(), Some(self.thread()), "{event}");
        let diagnosis = event.diagnosis().unwrap();
        assert_eq!(diagnosis.cause(), heeler::Cause::Blocked, "{event}");
        let mut functions = diagnosis.frames().iter().filter_map(|frame| frame.function());
        assert!(functions.any(|name| name.contains("block_in_trap")), "{event}");
    }
}

#[inline(never)]
pub fn spin(length: Duration) {
    let started = Instant::now();
    while started.elapsed() < length {}
}

/// Queues so many tasks that each call `work` once that no worker parks for `length`.
pub fn saturate(handle: &Handle, length: Duration, work: fn(Duration)) -> impl Future + use<> {
    const POLL: Duration = ms(40);
    let until = Instant::now() + length;
    let task = move || async move {
        if Instant::now() < until {
            work(POLL);
        }
    };
    let count = (length.as_millis() / POLL.as_millis()) as usize * handle.metrics().num_workers();
    let tasks: Vec<_> = (0..count).map(|_| handle.spawn(task())).collect();
    async move {
        for task in tasks {
            task.await.unwrap();
        }
    }
}

/// Waits for the child to abort, and gives the report of the kill.
#[track_caller]
pub fn last_words(mut child: Process, kind: EventKind) -> String {
    let status = child.wait();
    assert_eq!(status.signal(), Some(Signal::ABORT.as_raw()), "{status}");
    let stderr = child.stderr();
    stderr[stderr.find(&format!("heeler: {kind}:")).unwrap()..].to_owned()
}

#[track_caller]
pub fn assert_survives(mut child: Process) {
    let status = child.wait();
    assert!(status.success(), "{status}");
}
