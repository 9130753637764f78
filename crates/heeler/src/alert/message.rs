//! What a sink is asked to say, before any service's format.

use std::fmt::Write;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use serde_json::{Value, json};

use super::text::{Escape, head, plain, tail, weight};
use crate::text::Brief;
use crate::{Event, EventKind};

/// Names that one alert lists. It counts the rest.
const MAX_NAMES: usize = 1_000;
const MAX_JSON_OUTPUT: usize = 16 * 1024;

/// Who is speaking.
pub(super) struct Origin {
    pub host: String,
    pub program: String,
}

pub(super) static ORIGIN: LazyLock<Origin> = LazyLock::new(|| {
    let path = std::env::current_exe().unwrap_or_default();
    Origin {
        host: gethostname::gethostname().to_string_lossy().into_owned(),
        program: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
    }
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Firing,
    /// More news of an alert that is already firing.
    Escalated,
    Resolved,
    Test,
}

/// What the receiver sees as one alert: a name in trouble, or the many names of a storm.
#[derive(Clone, Debug)]
pub(super) struct Alert {
    pub id: u64,
    pub started: SystemTime,
    /// The first thousand of its names.
    pub names: Vec<Arc<str>>,
    pub count: u64,
    /// Times that a name recovered and failed again under it.
    pub relapses: u64,
}

impl Alert {
    pub fn new(event: &Event) -> Self {
        let names = vec![Arc::clone(&event.watch)];
        Self { id: fastrand::u64(..), started: event.time(), names, count: 1, relapses: 0 }
    }

    pub fn add(&mut self, name: &Arc<str>) {
        self.count += 1;
        if self.names.len() < MAX_NAMES {
            self.names.push(Arc::clone(name));
        }
    }

    pub fn is_storm(&self) -> bool {
        self.count > 1
    }

    pub fn hex_id(&self) -> String {
        format!("{:016x}", self.id)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Message {
    pub stage: Stage,
    pub alert: Alert,
    /// The alarm, or on a resolve the event that ended the last incident.
    pub event: Event,
    /// Whether the receiver holds another alert from this sink.
    pub others_firing: bool,
}

impl Message {
    pub fn alone(stage: Stage, alert: &Alert, event: &Event) -> Self {
        Self { stage, alert: alert.clone(), event: event.clone(), others_firing: false }
    }

    pub fn test() -> Self {
        let event = Event::new(EventKind::Warning, "heeler alert test").with_detail("is a test");
        Self::alone(Stage::Test, &Alert::new(&event), &event)
    }

    /// One line, with the host first so that no cut loses it.
    pub fn title(&self) -> String {
        let Alert { count, relapses, started, .. } = self.alert;
        let mut title = format!("{}: ", ORIGIN.host);
        let lasted = Brief(self.event.time().duration_since(started).unwrap_or_default());
        let _ = match self.stage {
            Stage::Test => return title + "this is a test of heeler's alerts; nothing is wrong",
            Stage::Firing if count > 1 => write!(title, "{count} watches are in trouble; first "),
            Stage::Resolved if count > 1 => {
                write!(title, "all {count} watches are well after {lasted}; last ")
            }
            Stage::Resolved if relapses > 0 => {
                write!(title, "resolved after {} incidents in {lasted}; last ", relapses + 1)
            }
            Stage::Resolved if self.event.silent().is_none() => {
                write!(title, "resolved after {lasted}; ")
            }
            _ => Ok(()),
        };
        title + &self.event.headline().to_string()
    }

    /// The title, the report and the job's output, in at most `limit` bytes once escaped for the
    /// service and then for JSON. The report keeps its start and the output its end.
    pub fn text(&self, limit: usize, escape: Escape) -> String {
        let mut text = head(&self.title(), limit / 4, escape);
        if self.alert.is_storm() {
            let names: Vec<_> = self.alert.names.iter().map(|name| format!("{name:?}")).collect();
            text += &head(&format!("\n  watches: {}", names.join(", ")), limit / 4, escape);
        }
        let report = self.event.to_string();
        let report = report.find('\n').map_or("", |end_of_headline| &report[end_of_headline..]);
        let output = self.event.output().map(str::trim_end).filter(|output| !output.is_empty());
        let output = |room: usize| {
            const LABEL: &str = "\nlast output:\n";
            let room = room.saturating_sub(weight(LABEL));
            output.map_or_else(String::new, |output| LABEL.to_owned() + &tail(output, room, escape))
        };
        let room = limit - weight(&text);
        text += &head(report, room - weight(&output(room / 2)), escape);
        let room = limit - weight(&text);
        text + &output(room)
    }

    /// The event's own object, and what a receiver needs to place it.
    pub fn json(&self) -> Value {
        let mut object = json!(self.event);
        object["host"] = json!(ORIGIN.host);
        object["program"] = json!(ORIGIN.program);
        object["pid"] = json!(std::process::id());
        object["alert_id"] = json!(self.alert.hex_id());
        object["status"] = json!(match self.stage {
            Stage::Firing | Stage::Escalated => "firing",
            Stage::Resolved => "resolved",
            Stage::Test => "test",
        });
        if self.stage == Stage::Test {
            object["event"] = json!("test");
            object["message"] = json!(self.title());
        }
        if self.alert.is_storm() {
            object["watch_count"] = json!(self.alert.count);
            object["watches"] = self.alert.names.iter().map(|name| json!(**name)).collect();
        }
        if self.alert.relapses > 0 {
            object["relapses"] = json!(self.alert.relapses);
        }
        if let Some(output) = self.event.output() {
            object["output"] = json!(tail(output, MAX_JSON_OUTPUT, plain));
        }
        object
    }
}

#[cfg(test)]
mod tests {
    use heeler_inspect::{Cause, Diagnosis};

    use super::*;

    fn noise(random: &mut fastrand::Rng, longest: usize) -> String {
        let alphabet = ['a', '"', '\\', '\n', '\u{1b}', '<', '看', '🐕'];
        (0..random.usize(..longest)).map(|_| random.choice(alphabet).unwrap()).collect()
    }

    #[test]
    fn any_text_fits_its_limit_as_json() {
        let random = &mut fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let dump = Diagnosis::new(Cause::Busy, "busy").with_note("dump", noise(random, 1500));
            let event = Event::new(EventKind::Stall, noise(random, 300))
                .with_diagnosis(dump)
                .with_output(noise(random, 1500));
            let mut alert = Alert::new(&event);
            (0..random.usize(..3)).for_each(|_| alert.add(&noise(random, 300).into()));
            let limit = random.usize(500..5000);
            let escape: Escape = |c| (c == '<').then_some("&lt;");
            let text = Message::alone(Stage::Firing, &alert, &event).text(limit, escape);
            assert!(json!(text).to_string().len() - 2 <= limit);
            assert!(!text.contains(['<', '\u{1b}']));
        }
    }

    #[test]
    fn a_long_report_keeps_its_start_and_long_output_its_end() {
        let dump = Diagnosis::new(Cause::Busy, "busy").with_note("dump", "frame\n".repeat(999));
        let event = Event::new(EventKind::Failed, "job")
            .with_diagnosis(dump)
            .with_output("old\n".repeat(999) + "last words\n");
        let text = Message::alone(Stage::Firing, &Alert::new(&event), &event).text(1000, plain);
        assert!(text.starts_with(&format!("{}: failed: \"job\"\n  busy\n", ORIGIN.host)), "{text}");
        assert!(text.contains("…\nlast output:\n…") && text.ends_with("old\nlast words"), "{text}");
    }
}
