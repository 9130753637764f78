//! One watch for each worker of a Tokio runtime, from what stable Tokio lets be seen.
//!
//! Tokio publishes two counters for each worker whenever that worker returns to its event loop.
//! The scanner reads them, so watching adds nothing to a poll. They leave two questions open:
//!
//! - *Is a silence one poll or many?* A worker with a backlog returns only every `event_interval`
//!   tasks. Unless that is 1, only a thread that does not run at all is known to be stuck.
//! - *Which thread is the worker?* `block_in_place` hands the role to another thread unannounced,
//!   and a current-thread runtime has no worker outside `block_on`. [`seats`] keeps the last
//!   sightings, and [`survey`] checks them against stacks before anything is claimed.
//!
//! [`turns`] interprets the counters, [`worker`] answers the scanner, and [`attendant`] is the
//! thread for all that the scanner may not do.

mod attendant;
mod crew;
mod measures;
mod place;
mod seats;
mod survey;
mod turns;
mod worker;

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock};

use heeler_inspect::thread_cpu_time;
use tokio::runtime::{Builder, Handle, Runtime, worker_index};
use tokio::task::AbortHandle;

use self::crew::{Crew, Form};
pub(super) use self::seats::Driving;
use self::worker::Worker;
use crate::watch::{WORKER_GROUP, lock};
use crate::{Error, Event, EventKind, Result, TaskWatch, ThreadId, Watchdog};

impl Watchdog {
    /// Watches each worker of a running Tokio runtime, as `worker_0`, `worker_1` and so on, under
    /// the workers' policy.
    ///
    /// A handle cannot tell one spinning poll from a backlog of short ones. Either is reported,
    /// but only a thread that has not run at all for the whole limit is killed.
    /// [`build_tokio`](Self::build_tokio) can tell them apart.
    ///
    /// ```
    /// #[tokio::main]
    /// async fn main() -> heeler::Result<()> {
    ///     let dog = heeler::Watchdog::start()?;
    ///     let _workers = dog.watch_tokio(&tokio::runtime::Handle::current())?;
    ///     Ok(())
    /// }
    /// ```
    pub fn watch_tokio(&self, handle: &Handle) -> Result<TokioWatch> {
        self.tokio_options().watch(handle)
    }

    /// Builds a Tokio runtime whose workers show their progress after every task, and watches it.
    ///
    /// It replaces the builder's `event_interval`, `on_thread_park` and `on_thread_unpark`.
    ///
    /// ```
    /// let dog = heeler::Watchdog::start()?;
    /// let runtime = dog.build_tokio(tokio::runtime::Builder::new_multi_thread().enable_all())?;
    /// runtime.block_on(async { /* the rest of main */ });
    /// # Ok::<(), heeler::Error>(())
    /// ```
    pub fn build_tokio(&self, builder: &mut Builder) -> Result<WatchedRuntime> {
        self.tokio_options().build(builder)
    }

    /// Sets up the watches of a Tokio runtime with a name or a group of their own.
    pub fn tokio_options(&self) -> TokioOptions<'_> {
        TokioOptions { dog: self, name: None, group: WORKER_GROUP }
    }
}

/// The options of a Tokio runtime's watches, from [`Watchdog::tokio_options`].
#[derive(Debug)]
#[must_use]
pub struct TokioOptions<'a> {
    dog: &'a Watchdog,
    name: Option<&'a str>,
    group: &'a str,
}

impl<'a> TokioOptions<'a> {
    /// Names the watches `NAME_worker_0` and so on. Without a name, a second runtime's are
    /// `runtime2_worker_0` and so on.
    pub fn name(mut self, name: &'a str) -> Self {
        self.name = Some(name);
        self
    }

    /// Puts the workers under another group's policy than `workers`.
    pub fn group(mut self, group: &'a str) -> Self {
        self.group = group;
        self
    }

    /// [`Watchdog::watch_tokio`] with these options.
    pub fn watch(self, handle: &Handle) -> Result<TokioWatch> {
        self.start(handle, Form::Handle).map(|(watch, _)| watch)
    }

    /// [`Watchdog::build_tokio`] with these options.
    pub fn build(self, builder: &mut Builder) -> Result<WatchedRuntime> {
        let hooks = Arc::new(OnceLock::<Box<[_]>>::new());
        let hook = |call: fn(&measures::Hooks)| {
            let hooks = hooks.clone();
            move || {
                if let Some((hooks, index)) = hooks.get().zip(worker_index()) {
                    call(&hooks[index]);
                }
            }
        };
        builder.event_interval(1);
        builder.on_thread_park(hook(measures::Hooks::park));
        builder.on_thread_unpark(hook(measures::Hooks::unpark));
        let runtime = builder.build();
        // The hooks serve this runtime alone, and the builder may be used again.
        builder.on_thread_park(|| ()).on_thread_unpark(|| ());
        let runtime = runtime.map_err(|error| Error::new(error).context("cannot start Tokio"))?;

        let dog = self.dog.clone();
        match self.start(runtime.handle(), Form::Built) {
            Ok((watch, workers)) => {
                hooks.get_or_init(|| workers.iter().map(|worker| worker.hooks()).collect());
                Ok(WatchedRuntime { watch, runtime, dog })
            }
            Err(error) => {
                // Dropping it would panic if the caller is itself in a runtime.
                runtime.shutdown_background();
                Err(error)
            }
        }
    }

    fn start(self, handle: &Handle, form: Form) -> Result<(TokioWatch, Vec<Arc<Worker>>)> {
        /// Keeps two runtimes from choosing the same free name.
        static NAMING: Mutex<()> = Mutex::new(());

        let Self { dog, group, .. } = self;
        let failed = |error: Error| error.context("cannot watch the Tokio runtime");
        let policy = dog.policy(group).map_err(failed)?;
        let crew = Arc::new(Crew::new(handle, form, policy, dog.hub().clone()));
        let sentinel = crew.spawn_sentinel();
        let mut watch = TokioWatch { watches: Vec::new(), crew: crew.clone(), sentinel };

        let _naming = lock(&NAMING);
        let prefix = self.free_prefix().map_err(failed)?;
        let mut workers = Vec::new();
        for index in 0..crew.seats.len() {
            let name = format!("{prefix}worker_{index}");
            let measures =
                dog.records_loop_stats().then(|| measures::start(dog, &name, group, form));
            let worker = Arc::new(Worker::new(crew.clone(), index, measures));
            watch.watches.push(dog.watch_builder(name).group(group).subject(worker.clone())?);
            workers.push(worker);
        }
        attendant::spawn(crew, workers.clone()).map_err(failed)?;

        let kills = !(policy.kill.is_zero() && policy.multikill.is_zero());
        if kills && form == Form::Handle && thread_cpu_time(ThreadId::current()).is_none() {
            let warning = "watch_tokio cannot kill on this platform, as it cannot tell whether a \
                           thread has run; use build_tokio";
            dog.emit(Event::new(EventKind::Warning, "").with_detail(warning));
        }
        Ok((watch, workers))
    }

    fn free_prefix(&self) -> Result<String> {
        let watches = self.dog.snapshot().watches;
        let is_free = |prefix: &str| {
            watches.iter().all(|watch| watch.name.strip_prefix(prefix) != Some("worker_0"))
        };
        match self.name {
            Some("") => Err(Error::new("its name is empty")),
            Some(name) if is_free(&format!("{name}_")) => Ok(format!("{name}_")),
            Some(name) => Err(Error::new(format_args!("the name {name:?} is taken"))),
            None if is_free("") => Ok(String::new()),
            None => {
                let mut numbered = (2..).map(|number: u64| format!("runtime{number}_"));
                Ok(numbered.find(|prefix| is_free(prefix)).unwrap_or_default())
            }
        }
    }
}

/// The watches on a Tokio runtime's workers. They end quietly when this is dropped, or when the
/// runtime shuts down.
#[must_use = "the workers are watched only while this is held"]
pub struct TokioWatch {
    watches: Vec<TaskWatch>,
    crew: Arc<Crew>,
    sentinel: AbortHandle,
}

impl Drop for TokioWatch {
    fn drop(&mut self) {
        self.watches.drain(..).for_each(TaskWatch::finish);
        self.crew.disband();
        self.sentinel.abort();
    }
}

impl fmt::Debug for TokioWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TokioWatch").field(&self.watches).finish()
    }
}

/// A Tokio [`Runtime`] and the watches on it, from [`Watchdog::build_tokio`].
#[derive(Debug)]
#[must_use = "dropping a runtime shuts it down"]
pub struct WatchedRuntime {
    /// Dropped first, as a shutdown may take long over its tasks' destructors.
    watch: TokioWatch,
    runtime: Runtime,
    dog: Watchdog,
}

impl WatchedRuntime {
    /// [`Runtime::block_on`], with the future under [`Watchdog::watch_main`].
    #[track_caller]
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.runtime.block_on(self.dog.watch_main(future))
    }

    /// The runtime itself, for calls that consume it, and the guard that keeps it watched.
    pub fn into_parts(self) -> (Runtime, TokioWatch) {
        (self.runtime, self.watch)
    }
}

impl Deref for WatchedRuntime {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        &self.runtime
    }
}
