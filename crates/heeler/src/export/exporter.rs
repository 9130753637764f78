//! The answer to each request, apart from any server.

use std::fmt;
use std::sync::{Arc, Mutex};

use http::{Response, StatusCode};

use super::families::families;
use super::reading::{Reader, Reading};
use super::route::{PLAIN_TEXT, Route, response};
use super::{envoy, prometheus, status};
use crate::Watchdog;
use crate::stats::{Health, WatchState};
use crate::text::{Brief, Escaped, truncate};
use crate::watch::lock;

/// With these, a probe's answer fits a socket's buffer and the 10 KB that Kubernetes reads.
const MAX_NAMED: usize = 10;
const MAX_NAME_BYTES: usize = 128;

/// Answers heeler's paths from your own HTTP server. Cheap to clone.
///
/// Keep one for the life of the process, since it remembers which names have series. Its calls
/// block while the scanner answers.
///
/// ```
/// let dog = heeler::Watchdog::start()?;
/// let exporter = heeler::export::Exporter::new(&dog);
/// assert!(exporter.metrics().contains("\nheeler_live 1\n"));
/// assert_eq!(exporter.respond("/healthz").status(), 200);
/// # Ok::<(), heeler::Error>(())
/// ```
#[derive(Clone)]
pub struct Exporter {
    dog: Watchdog,
    reader: Arc<Mutex<Reader>>,
}

impl Exporter {
    /// Starts no thread and opens no port.
    pub fn new(dog: &Watchdog) -> Self {
        Self { dog: dog.clone(), reader: Arc::default() }
    }

    /// The metrics in Prometheus's text format, which you may append to your own.
    pub fn metrics(&self) -> String {
        prometheus::Text(&families(&self.read())).to_string()
    }

    /// The answer to a GET of `path_and_query`, such as `/healthz` or `/status?limit=10`.
    ///
    /// It checks no token and no host: `/` and `/status` show stacks, so guard them yourself.
    pub fn respond(&self, path_and_query: &str) -> Response<String> {
        match Route::parse(path_and_query) {
            Ok(route) => self.answer(&route),
            Err(refusal) => refusal.into_response(),
        }
    }

    pub(super) fn answer(&self, route: &Route) -> Response<String> {
        let (content_type, body) = match route {
            Route::Live => return probe(&self.dog.health(), Health::is_live),
            Route::Ready => return probe(&self.dog.health(), Health::is_ready),
            Route::Metrics => (prometheus::CONTENT_TYPE, self.metrics()),
            Route::Stats => (PLAIN_TEXT, envoy::Text(&envoy::tree(&self.read())).to_string()),
            Route::Status(selection) => {
                ("application/json", status::render(&self.read(), selection))
            }
            Route::File { content_type, text } => (*content_type, (*text).to_owned()),
        };
        response(StatusCode::OK, content_type, body)
    }

    pub(super) fn keep_up(&self) {
        lock(&self.reader).keep_up(&self.dog);
    }

    fn read(&self) -> Reading {
        lock(&self.reader).read(&self.dog)
    }
}

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exporter").finish_non_exhaustive()
    }
}

fn probe(health: &Health, passes: fn(&Health) -> bool) -> Response<String> {
    if passes(health) {
        return response(StatusCode::OK, PLAIN_TEXT, "ok\n".into());
    }
    let named = health.troubled.iter().take(MAX_NAMED).map(|watch| {
        let name = Escaped(truncate(&watch.name, MAX_NAME_BYTES));
        let (silent, limit) = (Brief(watch.silent), Brief(watch.limit));
        match watch.state {
            WatchState::Dead => format!("dead: \"{name}\" ended without finishing\n"),
            _ => format!("stalled: \"{name}\" has made no progress for {silent} (limit {limit})\n"),
        }
    });
    let mut reasons: String = named.collect();
    if health.troubled.len() > MAX_NAMED {
        reasons += "and more\n";
    }
    if health.scanner_silent {
        reasons += "unknown: the scanner did not answer within a second\n";
    }
    if health.is_live() {
        reasons +=
            &format!("starting: waiting for the first beat of {} watch(es)\n", health.starting);
    }
    response(StatusCode::SERVICE_UNAVAILABLE, PLAIN_TEXT, reasons)
}
