//! A watch on the polls of one future.

use std::fmt;
use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll};
use std::time::Duration;

use super::thread_cell::ThreadCell;
use super::workers::Driving;
use crate::text::check_duration;
use crate::watch::{MAIN_GROUP, Subject};
use crate::{Result, TaskWatch, ThreadId, Watchdog};

/// The limits of [`Watchdog::watch_future`]. Passing either is a stall.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FutureLimits {
    /// The longest that one poll may take.
    pub poll: Duration,
    /// The longest that the future may go without being polled. `None` lets it wait for ever.
    pub wait: Option<Duration>,
}

impl Watchdog {
    /// Watches the future that `main` gives to `block_on`, as `main_thread` and under that
    /// group's policy. Only its polls are timed: it may wait for ever.
    ///
    /// ```
    /// #[tokio::main]
    /// async fn main() -> heeler::Result<()> {
    ///     let dog = heeler::Watchdog::start()?;
    ///     dog.watch_main(async { /* the rest of main */ }).await;
    ///     Ok(())
    /// }
    /// ```
    #[track_caller]
    pub fn watch_main<F: IntoFuture>(&self, future: F) -> Watched<F::IntoFuture> {
        let polls = Arc::new(Polls::default());
        let watch = self.watch_builder(MAIN_GROUP).group(MAIN_GROUP).subject(polls.clone());
        let watch = watch.expect("the name is valid, and every watchdog has the group");
        Watched::new(future.into_future(), watch, polls, None, Role::UnpolledMain)
    }

    /// Watches one future, on any executor. A long poll is reported with its stack, and a long
    /// wait with the place of this call.
    ///
    /// Any poll counts as progress. A future that wakes often but may achieve nothing needs
    /// [`watch_task`](Self::watch_task) and a beat after each success.
    #[track_caller]
    pub fn watch_future<F: IntoFuture>(
        &self,
        name: impl AsRef<str>,
        limits: FutureLimits,
        future: F,
    ) -> Result<Watched<F::IntoFuture>> {
        check_duration("the limit on a poll", limits.poll)?;
        limits.wait.map(|wait| check_duration("the limit on a wait", wait)).transpose()?;
        let polls = Arc::new(Polls::default());
        let watch = self.watch_builder(name).grace(limits.poll).subject(polls.clone())?;
        Ok(Watched::new(future.into_future(), watch, polls, limits.wait, Role::Plain))
    }
}

pin_project_lite::pin_project! {
    /// A future under watch, from [`Watchdog::watch_main`] or [`Watchdog::watch_future`].
    ///
    /// Completing it or dropping it ends the watch quietly. A panic in it reports `died`.
    #[must_use = "futures do nothing unless polled"]
    pub struct Watched<F> {
        #[pin]
        future: F,
        vigil: Vigil,
    }
}

impl<F> Watched<F> {
    #[track_caller]
    fn new(
        future: F,
        watch: TaskWatch,
        polls: Arc<Polls>,
        wait: Option<Duration>,
        role: Role,
    ) -> Self {
        let mut vigil = Vigil { watch: None, polls, wait, place: Location::caller(), role };
        vigil.begin_wait(watch);
        Self { future, vigil }
    }
}

impl<F: Future> Future for Watched<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        // The watch lives in this frame during the poll, so that a panic drops it.
        let Some(watch) = this.vigil.begin_poll() else { return this.future.poll(context) };
        let result = this.future.poll(context);
        this.vigil.begin_wait(watch);
        if result.is_ready() {
            this.vigil.finish();
        }
        result
    }
}

impl<F> fmt::Debug for Watched<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watched").field("watch", &self.vigil.watch).finish_non_exhaustive()
    }
}

enum Role {
    Plain,
    UnpolledMain,
    /// It proves that a current-thread runtime is being driven.
    Driver {
        _proof: Driving,
    },
}

struct Vigil {
    watch: Option<TaskWatch>,
    polls: Arc<Polls>,
    wait: Option<Duration>,
    place: &'static Location<'static>,
    role: Role,
}

impl Vigil {
    fn begin_poll(&mut self) -> Option<TaskWatch> {
        let watch = self.watch.take()?;
        if matches!(self.role, Role::UnpolledMain) {
            self.role = Driving::begin().map_or(Role::Plain, |_proof| Role::Driver { _proof });
        }
        self.polls.thread.claim();
        self.polls.under_way.store(true, Release);
        watch.set_idle(false, Some(self.place));
        Some(watch)
    }

    fn begin_wait(&mut self, watch: TaskWatch) {
        match self.wait {
            Some(limit) => watch.set_allowance(limit, Some(self.place)),
            None => watch.set_idle(true, Some(self.place)),
        }
        self.polls.under_way.store(false, Release);
        self.watch = Some(watch);
    }

    fn finish(&mut self) {
        self.role = Role::Plain;
        if let Some(watch) = self.watch.take() {
            watch.finish();
        }
    }
}

impl Drop for Vigil {
    fn drop(&mut self) {
        self.finish();
    }
}

#[derive(Default)]
struct Polls {
    under_way: AtomicBool,
    thread: ThreadCell,
}

impl Subject for Polls {
    /// Between polls the thread is doing other work, so the future has none.
    fn thread(&self) -> Option<ThreadId> {
        self.under_way.load(Acquire).then(|| self.thread.get())?
    }
}
