//! Envoy's stat tree over statsd and DogStatsD.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};
use std::time::Duration;

use super::Reporter;
use super::envoy::tree;
use super::families::Value;
use super::reading::{Reading, SUMMARY, quantile};
use super::roster::plain;
use super::server::resolve;
use crate::{Error, Event, EventKind, Result, Watchdog};

/// Fits one Ethernet frame.
const MAX_PACKET_BYTES: usize = 1432;
/// The room kept for any value, so that the number of packets does not depend on the values.
const VALUE_BYTES: usize = 20;
const MAX_PREFIX_BYTES: usize = 200;

/// Sets up a [`Reporter`] that sends Envoy's stat tree over UDP.
///
/// A histogram goes as a count and four gauges, so traffic does not grow with load.
///
/// ```
/// # let dog = heeler::Watchdog::start()?;
/// # let agent = std::net::UdpSocket::bind("127.0.0.1:0")?;
/// # let address = agent.local_addr()?.to_string();
/// let _statsd = heeler::export::Statsd::to(address).dogstatsd().start(&dog)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Statsd {
    address: String,
    prefix: String,
    interval: Duration,
    tags: bool,
}

impl Statsd {
    /// Sends to `HOST:PORT`, or to a bare port on loopback. A name is looked up once, at the start.
    pub fn to(address: impl Into<String>) -> Self {
        Self {
            address: address.into(),
            prefix: "envoy".into(),
            interval: Duration::from_secs(5),
            tags: false,
        }
    }

    /// Moves each worker's number out of the name and into the tag `envoy.worker_id`.
    pub fn dogstatsd(mut self) -> Self {
        self.tags = true;
        self
    }

    /// The first part of every name. `envoy` by default, so that Envoy's dashboards work.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// The time between flushes. 5 s by default.
    pub fn interval(mut self, interval: Duration) -> Self {
        self.interval = interval;
        self
    }

    /// Checks the settings and starts sending.
    pub fn start(self, dog: &Watchdog) -> Result<Reporter> {
        let attempt = format!("cannot send statsd to {:?}", self.address);
        self.connect(dog).map_err(|error| error.context(attempt))
    }

    fn connect(self, dog: &Watchdog) -> Result<Reporter> {
        let is_plain = |part: &str| !part.is_empty() && plain(part) == part;
        if self.prefix.len() > MAX_PREFIX_BYTES || !self.prefix.split('.').all(is_plain) {
            return Err(Error::new(format_args!(
                "the prefix {:?} must be up to {MAX_PREFIX_BYTES} letters, digits, _ or -, with dots between parts",
                self.prefix
            )));
        }
        let agent = resolve(&self.address)?;
        let socket = match agent.is_ipv4() {
            true => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
            false => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
        };
        let socket = socket.map_err(Error::new)?;
        socket.set_write_timeout(Some(Duration::from_millis(100))).map_err(Error::new)?;

        let (hub, interval, mut warned) = (dog.hub().clone(), self.interval, false);
        let mut encoder = Encoder { settings: self, sent: HashMap::new() };
        Reporter::start("statsd", dog, interval, move |reading| {
            let packets = encoder.packets(reading);
            let failures: Vec<_> = packets
                .iter()
                .filter_map(|packet| socket.send_to(packet.as_bytes(), agent).err())
                .collect();
            if let (Some(error), false) = (failures.first(), warned) {
                let detail =
                    format!("cannot send {} statsd packets to {agent}: {error}", failures.len());
                hub.emit(Event::new(EventKind::Warning, "").with_detail(detail));
            }
            warned = !failures.is_empty();
        })
    }
}

struct Encoder {
    settings: Statsd,
    /// Each counter's total at the last flush.
    sent: HashMap<String, u64>,
}

impl Encoder {
    fn packets(&mut self, reading: &Reading) -> Vec<String> {
        let Statsd { prefix, tags, .. } = &self.settings;
        let before = std::mem::take(&mut self.sent);
        let mut packets = Packets::default();
        for stat in tree(reading) {
            let (name, tag) = match &stat.tagged {
                Some((name, worker)) if *tags => (name, format!("|#envoy.worker_id:{worker}")),
                _ => (&stat.name, String::new()),
            };
            let mut add = |leaf: &str, value: u64, kind: char| {
                packets.add(&format!("{prefix}.{name}{leaf}:"), value, &format!("|{kind}{tag}"));
            };
            match stat.value {
                Value::Counter(total) => {
                    // A total that has fallen has started again.
                    let last = before.get(&stat.name).filter(|&&last| last <= total);
                    match total - last.unwrap_or(&0) {
                        0 => {}
                        increase => add("", increase, 'c'),
                    }
                    self.sent.insert(stat.name, total);
                }
                Value::Gauge(level) => add("", level as u64, 'g'),
                // An empty interval sends zeros, since a statsd server repeats a gauge's last value.
                Value::Histogram(samples) => {
                    add(".count", samples.recent.count(), 'c');
                    for (leaf, share) in SUMMARY {
                        add(
                            &format!(".{leaf}"),
                            quantile(&samples.recent, share).as_micros() as u64,
                            'g',
                        );
                    }
                }
            }
        }
        packets.filled
    }
}

#[derive(Default)]
struct Packets {
    filled: Vec<String>,
    room: usize,
}

impl Packets {
    fn add(&mut self, head: &str, value: u64, tail: &str) {
        let size = head.len() + VALUE_BYTES + tail.len() + 1;
        match self.filled.last_mut() {
            Some(packet) if size <= self.room => *packet += &format!("\n{head}{value}{tail}"),
            _ => {
                self.filled.push(format!("{head}{value}{tail}"));
                self.room = MAX_PACKET_BYTES;
            }
        }
        self.room = self.room.saturating_sub(size);
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{event_loop, loops, read};
    use super::*;

    fn flush(encoder: &mut Encoder, misses: u64) -> Vec<String> {
        let mut snapshot = loops([event_loop("worker_3", &[(8, 9), (128, 1)], &[])]);
        snapshot.watches[0].misses = misses;
        let packets = encoder.packets(&read(snapshot));
        assert!(packets.iter().all(|packet| packet.len() <= MAX_PACKET_BYTES));
        packets.iter().flat_map(|packet| packet.lines()).map(str::to_owned).collect()
    }

    #[test]
    fn a_counter_goes_as_its_increase_and_only_when_it_moved() {
        let mut encoder = Encoder { settings: Statsd::to("8125"), sent: HashMap::new() };
        let mut counters = |misses| {
            let lines = flush(&mut encoder, misses);
            lines.into_iter().filter(|line| line.contains("watchdog")).collect::<Vec<_>>()
        };
        assert_eq!(counters(2), ["envoy.server.worker_3.watchdog_miss:2|c"]);
        assert_eq!(counters(2), [""; 0]);
        assert_eq!(counters(5), ["envoy.server.worker_3.watchdog_miss:3|c"]);
    }

    #[test]
    fn dogstatsd_moves_the_workers_number_to_a_tag() {
        let settings = Statsd::to("8125").dogstatsd();
        let lines = flush(&mut Encoder { settings, sent: HashMap::new() }, 1);
        for line in [
            "server.worker_watchdog_miss:1|c",
            "listener_manager.worker_dispatcher.loop_duration_us.count:10|c",
            "listener_manager.worker_dispatcher.loop_duration_us.p50:8|g",
            "listener_manager.worker_dispatcher.loop_duration_us.max:128|g",
        ] {
            assert!(
                lines.contains(&format!("envoy.{line}|#envoy.worker_id:3")),
                "{line}: {lines:#?}"
            );
        }
    }
}
