//! The client, and the thread that works for it.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;

use tokio::runtime::{self, Handle, Runtime};
use tokio::sync::oneshot;

use super::departures::Departures;
use super::embargo::Embargoes;
use super::keeper::Keeper;
use super::options::{Lock, check_lease};
use super::report::Reporter;
use super::rooms::Rooms;
use super::store::{Address, Key, Store};
use super::{Error, ErrorKind, Result, blocking};
use crate::stats::{HeldLock, Snapshot, Source};
use crate::{Secret, Watchdog};

const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_SAMPLED_LOCKS: usize = 100;

/// A client of one lock store. Clones share its connections and its renewing thread.
///
/// Its async methods need a Tokio runtime with I/O and timers. Renewal does not depend on it.
#[derive(Clone)]
pub struct Locks(pub(super) Arc<Client>);

/// The settings of a [`Locks`] client.
#[must_use]
pub struct Builder {
    url: String,
    prefix: Option<String>,
    lease: Duration,
    timeout: Duration,
    watchdog: Option<Watchdog>,
}

pub(super) struct Client {
    pub prefix: String,
    pub lease: Duration,
    pub store: Arc<Store>,
    pub keeper: Arc<Keeper>,
    pub rooms: Arc<Rooms>,
    pub embargoes: Embargoes,
    pub departures: Arc<Departures>,
    pub reporter: Arc<Reporter>,
    /// The runtime on the client's own thread.
    pub background: Handle,
    /// The runtime that blocking callers take turns to drive.
    foreground: OnceLock<Result<Foreground>>,
    _stop_background: oneshot::Sender<()>,
}

impl Locks {
    /// Connects with the default settings. See [`Locks::builder`] for the URL.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder(url).connect().await
    }

    /// Starts on a client's settings.
    ///
    /// `url` is one of these, or `env:VAR` or `@FILE` for a place that holds one:
    ///
    /// ```text
    /// redis://[USER:PASSWORD@]HOST[:PORT][/DB]
    /// redis+sentinel://[USER:PASSWORD@]HOST[:PORT],.../MASTER[/DB]
    /// redis+cluster://[USER:PASSWORD@]HOST[:PORT],...
    /// ```
    ///
    /// Write `rediss` for TLS. The query may set `prefix`, the PEM files `ca`, `cert` and `key`,
    /// and `sentinel_username` and `sentinel_password`.
    pub fn builder(url: impl AsRef<str>) -> Builder {
        Builder {
            url: url.as_ref().to_owned(),
            prefix: None,
            lease: Duration::from_secs(30),
            timeout: Duration::from_secs(3),
            watchdog: None,
        }
    }

    /// Names a lock. Nothing is sent until it is used.
    pub fn lock(&self, name: impl AsRef<str>) -> Lock {
        Lock::new(self.clone(), self.key(name.as_ref()))
    }

    /// The same client, for callers without a runtime.
    pub fn blocking(&self) -> blocking::Locks {
        blocking::Locks(self.clone())
    }

    pub(super) fn key(&self, name: &str) -> Key {
        Key::new(&self.0.prefix, name)
    }

    /// Runs `work` to its end on the calling thread, which then does its own I/O.
    pub(super) fn block_on<T: Send>(
        &self,
        work: impl Future<Output = Result<T>> + Send,
    ) -> Result<T> {
        let foreground = self.0.foreground.get_or_init(|| Ok(Foreground(Some(new_runtime()?))));
        let runtime = foreground.as_ref().map_err(Error::clone)?.0.as_ref();
        let runtime = runtime.expect("the runtime is only taken on drop");
        if Handle::try_current().is_err_and(|error| error.is_missing_context()) {
            return runtime.block_on(work);
        }
        // Tokio does not let a thread enter a second runtime.
        std::thread::scope(|scope| {
            let helper = std::thread::Builder::new().spawn_scoped(scope, || runtime.block_on(work));
            let outcome = helper.map_err(cannot_start)?.join();
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

impl Builder {
    /// Puts `prefix` before every name, in place of the URL's `prefix`. None by default.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = Some(prefix.into());
        self
    }

    /// The [`lease`](Lock::lease) of locks that set none. 30 s by default.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// How long a server may take to accept a connection or to answer. 3 s by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Makes losses and warnings events of `watchdog`, and adds the locks to its statistics.
    pub fn watchdog(mut self, watchdog: &Watchdog) -> Self {
        self.watchdog = Some(watchdog.clone());
        self
    }

    /// Builds the client, and checks that the store answers and accepts the password.
    pub async fn connect(self) -> Result<Locks> {
        let locks = self.build()?;
        locks.0.store.greet().await?;
        Ok(locks)
    }

    /// The blocking form of [`connect`](Self::connect).
    pub fn connect_blocking(self) -> Result<blocking::Locks> {
        let locks = self.build()?;
        locks.block_on(locks.0.store.greet())?;
        Ok(locks.blocking())
    }

    /// Checks the settings and builds the client without connecting. The first request connects.
    pub fn build(self) -> Result<Locks> {
        let invalid = |fault: &dyn fmt::Display| Error::new(ErrorKind::InvalidSetting, fault);
        let url = Secret::resolve(&self.url).map_err(|error| invalid(&error));
        let address = url.and_then(|url| Address::parse(url.expose()));
        let address = address.map_err(|error| error.context("invalid store URL"))?;
        check_lease(self.lease)?;
        if self.timeout.is_zero() || self.timeout > MAX_TIMEOUT {
            return Err(invalid(&"the store's timeout must be above zero and at most an hour"));
        }

        let prefix = self.prefix.unwrap_or_else(|| address.prefix.clone());
        let reporter = Arc::new(Reporter::new(self.watchdog.as_ref().map(|it| it.hub().clone())));
        let store = Arc::new(Store::new(address, self.timeout, Arc::clone(&reporter))?);
        let (background, _stop_background) = start_background()?;
        let keeper = Arc::new(Keeper::default());
        background.spawn(Arc::clone(&keeper).run(Arc::clone(&store)));
        let doubter = Arc::clone(&keeper);
        background.spawn(Arc::clone(&store).follow_topology(move || doubter.doubt(|_| true)));
        let client = Arc::new(Client {
            prefix,
            lease: self.lease,
            rooms: Rooms::start(&store, &background),
            store,
            keeper,
            embargoes: Embargoes::default(),
            departures: Arc::default(),
            reporter,
            background,
            foreground: OnceLock::new(),
            _stop_background,
        });
        if let Some(watchdog) = self.watchdog {
            watchdog.add_source(Arc::downgrade(&client) as Weak<dyn Source>);
        }
        Ok(Locks(client))
    }
}

fn new_runtime() -> Result<Runtime> {
    runtime::Builder::new_current_thread().enable_io().enable_time().build().map_err(cannot_start)
}

/// Starts a runtime on a thread that ends when the sender is dropped.
fn start_background() -> Result<(Handle, oneshot::Sender<()>)> {
    let (stop, stopped) = oneshot::channel();
    let (started, handle) = mpsc::channel();
    let thread = std::thread::Builder::new().name("heeler-lock".into()).spawn(move || {
        let runtime = new_runtime();
        let _ = started.send(runtime.as_ref().map(|it| it.handle().clone()).map_err(Error::clone));
        let _ = runtime.map(|runtime| runtime.block_on(stopped));
    });
    thread.map_err(cannot_start)?;
    Ok((handle.recv().map_err(cannot_start)??, stop))
}

fn cannot_start(error: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unreachable, format_args!("cannot start the lock client: {error}"))
}

/// A runtime that may be dropped inside another.
struct Foreground(Option<Runtime>);

impl Drop for Foreground {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

impl Source for Client {
    fn report(&self, snapshot: &mut Snapshot) {
        let stats = &mut snapshot.locks;
        stats.held += self.keeper.len() as u64;
        stats.waiting += self.reporter.waiting.load(Relaxed);
        stats.acquired += self.reporter.acquired.load(Relaxed);
        stats.waited += self.reporter.waited.load(Relaxed);
        stats.lost += self.reporter.lost.load(Relaxed);
        let holds = self.keeper.holds(MAX_SAMPLED_LOCKS - stats.sample.len(), |_| true);
        stats.sample.extend(holds.iter().map(|hold| HeldLock {
            name: hold.name().into(),
            remaining: hold.time_left(),
            token: hold.token(),
        }));
    }
}

impl fmt::Debug for Locks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut locks = f.debug_struct("Locks");
        locks.field("prefix", &self.0.prefix).field("lease", &self.0.lease).finish_non_exhaustive()
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("Builder");
        builder.field("prefix", &self.prefix).field("lease", &self.lease);
        builder.field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
