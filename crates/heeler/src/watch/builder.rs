use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::action::{ActionFn, Actions};
use super::diagnose::Diagnoser;
use super::dispatch::{self, Crew};
use super::group::Group;
use super::hub::{Audience, Callback, CallbackFn};
use super::inbox::Inbox;
use super::kill::Trigger;
use super::log::Reporter;
use super::scanner::Scanner;
use super::watchdog::Shared;
use super::{DEFAULT_GROUP, Hub, Log, Policy, Watchdog, worker};
use crate::text::check_duration;
use crate::{Config, Event, EventKind, Result};

/// Sets up a [`Watchdog`].
#[derive(Default)]
#[must_use]
pub struct Builder {
    config: Config,
    log: Log,
    flush_timeout: Option<Duration>,
    callbacks: Vec<CallbackFn>,
    actions: HashMap<String, ActionFn>,
    #[cfg(feature = "alerts")]
    pub(crate) alerts: crate::alert::Plan,
}

impl Builder {
    /// Sets the policies, and adds the config's alert sinks.
    pub fn config(mut self, config: Config) -> Self {
        self.config = config;
        self
    }

    /// Chooses where reports go. Stderr by default. A kill is always written there.
    pub fn log(mut self, log: Log) -> Self {
        self.log = log;
        self
    }

    /// Calls `callback` with every event, in order, on a thread of its own.
    ///
    /// It may block or panic without harming anything else. Up to 65,536 events wait for it.
    pub fn on_event(mut self, callback: impl FnMut(&Event) + Send + 'static) -> Self {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// Registers a function that policies can name, in code with
    /// [`Action::custom`](crate::Action::custom) or in a file with `custom: NAME`.
    ///
    /// It gets one event for each watch of the group that passed the threshold in one scan.
    pub fn action(
        mut self,
        name: impl Into<String>,
        action: impl Fn(&[Event]) + Send + Sync + 'static,
    ) -> Self {
        self.actions.insert(name.into(), Arc::new(action));
        self
    }

    /// The most that a kill, or dropping the last handle, waits for reports, actions and alerts.
    /// 2 s by default.
    pub fn flush_timeout(mut self, limit: Duration) -> Self {
        self.flush_timeout = Some(limit);
        self
    }

    /// Checks the settings and starts the watchdog's threads.
    pub fn start(self) -> Result<Watchdog> {
        #[cfg(feature = "alerts")]
        return self.config.alerts().to_vec().into_iter().fold(self, Self::alert).start_threads();
        #[cfg(not(feature = "alerts"))]
        self.start_threads()
    }

    fn start_threads(self) -> Result<Watchdog> {
        self.config.check()?;
        let flush_timeout = self.flush_timeout.unwrap_or(Duration::from_secs(2));
        check_duration("flush_timeout", flush_timeout)?;

        let (inbox, reader) = Inbox::new();
        let plain = Policy::default();
        let policies = self.config.policies().chain([(DEFAULT_GROUP, &plain)]);
        let groups: Vec<_> = policies
            .map(|(name, policy)| Arc::new(Group::new(name, policy.clone(), inbox.clone())))
            .collect();
        let audience = Arc::new(Audience::default());
        let hub = Hub {
            inbox: inbox.clone(),
            audience: Arc::downgrade(&audience),
            counters: Arc::default(),
            sources: Arc::default(),
        };

        hub.add_listener(Arc::new(Reporter::spawn(self.log, hub.counters.clone())?));
        for callback in self.callbacks {
            hub.add_listener(Arc::new(Callback::spawn(callback, hub.counters.clone())?));
        }
        #[cfg(feature = "alerts")]
        self.alerts.start(&hub)?;

        let actions = Actions::spawn(&groups, &self.actions, &hub)?;
        let crew = Arc::new(Crew { diagnoser: Diagnoser::spawn()?, audience, actions });
        let trigger = Trigger::spawn(Arc::downgrade(&crew), flush_timeout)?;
        let (dispatcher, notices) = mpsc::sync_channel(512);
        worker::spawn("dispatch", move || dispatch::run(&notices, &crew))?;
        let scanner = Scanner::new(reader, dispatcher, trigger, hub.counters.clone());
        worker::spawn("scan", move || scanner.run())?;

        for warning in self.config.warnings() {
            hub.emit(Event::new(EventKind::Warning, "").with_detail(warning));
        }
        let loop_stats = self.config.loop_stats;
        Ok(Watchdog::new(Shared { hub, groups, loop_stats, flush_timeout }))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("config", &self.config).finish_non_exhaustive()
    }
}
