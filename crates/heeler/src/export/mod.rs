//! Metrics, health probes and a status page.
//!
//! | To | Use |
//! |---|---|
//! | serve probes, Prometheus metrics and the page on a port | [`Server`] |
//! | serve the same from your own HTTP server | [`Exporter`] |
//! | push Envoy's stat tree over statsd or DogStatsD | [`Statsd`] |
//! | feed the `metrics` crate | `Reporter::to_metrics`, with the feature `metrics` |
//!
//! ```
//! let dog = heeler::Watchdog::start()?;
//! let server = heeler::export::Server::builder("127.0.0.1:0").start(&dog)?;
//! println!("status page at http://{}/", server.local_addr());
//! # Ok::<(), heeler::Error>(())
//! ```

// snapshot ─► reading ─┬► families ─► prometheus, bridge
//             (roster) ├► envoy ────► statsd
//                      └► status ───► page
//                         (finding)

#[cfg(feature = "metrics")]
mod bridge;
mod envoy;
mod exporter;
mod families;
mod finding;
#[cfg(test)]
mod fixtures;
mod measure;
mod prometheus;
mod reading;
mod reporter;
mod roster;
mod route;
mod server;
mod statsd;
mod status;

pub use exporter::Exporter;
pub use reporter::Reporter;
pub use server::{Server, ServerBuilder};
pub use statsd::Statsd;
