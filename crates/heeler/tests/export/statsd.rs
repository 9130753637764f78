use std::net::UdpSocket;

use heeler::export::Statsd;
use testkit::{PATIENCE, ms};

use crate::{AWKWARD_NAMES, HOUR, patient_dog, quiet_dog, stalled};

struct Agent(UdpSocket);

impl Agent {
    fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket)
    }

    /// A sender that flushes only when it is dropped.
    fn sender(&self) -> Statsd {
        Statsd::to(self.0.local_addr().unwrap().to_string()).interval(HOUR)
    }

    fn packet(&self) -> String {
        let mut buffer = [0; 65_536];
        let length = self.0.recv(&mut buffer).unwrap();
        String::from_utf8(buffer[..length].into()).unwrap()
    }

    /// Everything sent so far.
    fn packets(&self) -> Vec<String> {
        self.0.send_to(b"end", self.0.local_addr().unwrap()).unwrap();
        std::iter::repeat_with(|| self.packet()).take_while(|packet| packet != "end").collect()
    }
}

#[test]
fn a_stall_arrives_at_the_next_flush() {
    let (dog, agent) = (quiet_dog(), Agent::start());
    let _sender = agent.sender().interval(ms(20)).start(&dog).unwrap();
    let _watch = dog.watch_builder("worker_0").group("workers").task().unwrap();
    let mut wanted = vec![
        "envoy.workers.watchdog_miss:1|c",
        "envoy.workers.watchdog_mega_miss:1|c",
        "envoy.server.worker_0.watchdog_miss:1|c",
        "envoy.server.worker_0.watchdog_mega_miss:1|c",
        "envoy.heeler.watches.workers.stalled:1|g",
    ];
    testkit::wait_until("every line", || {
        let packet = agent.packet();
        wanted.retain(|line| !packet.lines().any(|found| found == *line));
        wanted.is_empty()
    });
}

#[test]
fn no_name_can_break_or_forge_a_line() {
    let (dog, agent) = (quiet_dog(), Agent::start());
    let _watches = AWKWARD_NAMES.map(|name| stalled(&dog, name));
    drop(agent.sender().prefix("shop.eu").start(&dog).unwrap());
    let text = agent.packets().join("\n");
    for line in text.lines() {
        let (name, rest) = line.split_once(':').unwrap();
        let (value, kind) = rest.split_once('|').unwrap();
        assert!(name.starts_with("shop.eu.") && value.parse::<u64>().is_ok(), "{line}");
        assert!(
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)),
            "{line}"
        );
        assert!(["c", "g"].contains(&kind), "{line}");
    }
    assert_eq!(text.matches("watchdog_mega_miss:1|c").count(), AWKWARD_NAMES.len());
}

#[test]
fn bad_settings_name_their_cause() {
    let (dog, agent) = (quiet_dog(), Agent::start());
    for (sender, fault) in [
        (Statsd::to("localhost"), "cannot send statsd to \"localhost\": write a port"),
        (agent.sender().prefix("a:b"), "the prefix \"a:b\" must be"),
        (agent.sender().interval(ms(0)), "the interval is 0s"),
    ] {
        let error = sender.start(&dog).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn a_million_turns_take_as_many_packets_as_a_hundred() {
    let flush_after = |turns: u32| {
        let (dog, agent) = (patient_dog(), Agent::start());
        let sender = agent.sender().start(&dog).unwrap();
        let mut watch = dog.watch_loop("worker_0", "workers").unwrap();
        // The first poll ends no turn.
        for _ in 0..=turns {
            watch.before_poll(None);
            watch.after_poll();
        }
        drop(sender);
        let packets = agent.packets();
        let count =
            format!("envoy.listener_manager.worker_0.dispatcher.loop_duration_us.count:{turns}|c");
        assert!(packets.join("\n").lines().any(|line| line == count), "{packets:#?}");
        packets.len()
    };
    assert_eq!(flush_after(100), flush_after(1_000_000));
}
