//! Against a real Alertmanager, which passes what it gets on to a webhook.

use std::process::Command;

use heeler::EventKind;
use heeler::alert::Sink;
use serde_json::Value;
use testkit::child::Process;
use testkit::http::Recorder;
use testkit::{free_port, ms, wait_for, wait_until};

use crate::Rig;

struct Alertmanager {
    url: String,
    _process: Process,
    receiver: Recorder,
    _directory: tempfile::TempDir,
}

impl Alertmanager {
    fn start() -> Self {
        let (directory, receiver) = (tempfile::tempdir().unwrap(), Recorder::start());
        let config = format!(
            "route: {{receiver: hook, group_by: ['...'], group_wait: 0s, group_interval: 1s}}\n\
             receivers: [{{name: hook, webhook_configs: [{{url: '{}'}}]}}]",
            receiver.url("/")
        );
        std::fs::write(directory.path().join("config.yml"), config).unwrap();
        let address = format!("127.0.0.1:{}", free_port());
        let process = Process::spawn(
            Command::new("prometheus-alertmanager")
                .args(["--config.file=config.yml", "--storage.path=.", "--cluster.listen-address="])
                .arg(format!("--web.listen-address={address}"))
                .current_dir(&directory),
        );
        wait_until("Alertmanager to listen", || std::net::TcpStream::connect(&address).is_ok());
        Self {
            url: format!("http://{address}"),
            _process: process,
            receiver,
            _directory: directory,
        }
    }

    fn notified(&self, status: &str) -> Vec<Value> {
        let alerts = self.receiver.requests().into_iter().map(|r| r.json()["alerts"][0].take());
        alerts.filter(|alert| alert["status"] == status).collect()
    }

    fn wait_for(&self, status: &str) -> Value {
        wait_for(status, || self.notified(status).pop())
    }
}

#[test]
fn a_stall_fires_and_resolves() {
    let server = Alertmanager::start();
    let rig = Rig::new(&[("alertmanager", &format!("{}#label=team:shop", server.url))]);
    let watch = rig.dog.watch("订单 \"orders\"", ms(200)).unwrap();
    watch.beat();
    let firing = server.wait_for("firing");
    assert_eq!(firing["labels"]["watch"], "订单 \"orders\"");
    assert_eq!(firing["labels"]["team"], "shop");
    let description = firing["annotations"]["description"].as_str().unwrap();
    assert!(description.contains("has made no progress") && description.contains("last beat at"));
    watch.finish();
    assert_eq!(server.wait_for("resolved")["fingerprint"], firing["fingerprint"]);
    assert_eq!(rig.settle(), [(2, 0)]);
}

#[test]
fn an_alert_is_kept_firing_while_the_process_lives_and_lapses_after() {
    let server = Alertmanager::start();
    let rig = Rig::new(&[("alertmanager", &format!("{}#linger=4s", server.url))]);
    rig.emit(EventKind::Failed, "job");
    wait_until("more reminders than one lifetime holds", || rig.dog.snapshot().alerts[0].sent > 6);
    assert_eq!((server.notified("firing").len(), server.notified("resolved").len()), (1, 0));
    drop(rig);
    server.wait_for("resolved");
}

#[test]
fn a_test_alert_reaches_the_receiver() {
    let server = Alertmanager::start();
    Sink::new("alertmanager", &server.url).unwrap().test().unwrap();
    assert_eq!(server.wait_for("firing")["labels"]["watch"], "heeler alert test");
}
