//! The effective settings, for people and for programs. Secrets are masked.

use std::fmt;
use std::time::Duration;

use serde::ser::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::Config;
use super::actions::EVENTS;
use crate::watch::{ActionKind, MAIN_GROUP, WORKER_GROUP};
use crate::{Action, EventKind, Policy};

const MASK: &str = "***";

enum Setting {
    Length(Duration),
    Other(Value),
}

type Settings = Vec<(&'static str, Setting)>;

fn thresholds(policy: &Policy) -> Settings {
    vec![
        ("miss_timeout", Setting::Length(policy.miss)),
        ("megamiss_timeout", Setting::Length(policy.stall)),
        ("kill_timeout", Setting::Length(policy.kill)),
        ("max_kill_timeout_jitter", Setting::Length(policy.kill_jitter)),
        ("multikill_timeout", Setting::Length(policy.multikill)),
        ("multikill_threshold", Setting::Other(policy.multikill_percent.into())),
    ]
}

fn action((event, action): &(EventKind, Action)) -> Settings {
    let text = |text: &str| Setting::Other(text.into());
    let event =
        EVENTS.iter().find(|(_, kind)| kind == event).map_or(event.as_str(), |known| known.0);
    let mut settings = vec![("event", text(event))];
    settings.extend(match &action.kind {
        ActionKind::Abort { wait } => {
            vec![("run", text("abort")), ("wait_duration", Setting::Length(*wait))]
        }
        ActionKind::Backtrace { cooldown } => {
            vec![("run", text("backtrace")), ("cooldown_duration", Setting::Length(*cooldown))]
        }
        ActionKind::Profile { directory, duration, max_files } => vec![
            ("run", text("profile")),
            ("profile_path", text(&directory.to_string_lossy())),
            ("profile_duration", Setting::Length(*duration)),
            ("max_profiles", Setting::Other((*max_files).into())),
        ],
        ActionKind::Custom { name } => vec![("custom", text(name))],
    });
    settings
}

/// The key that a group has in a file.
fn key(group: &str) -> &str {
    match group {
        MAIN_GROUP => "main_thread_watchdog",
        WORKER_GROUP => "worker_watchdog",
        named => named,
    }
}

impl Config {
    fn sink_kinds(&self) -> Vec<&str> {
        #[cfg(feature = "alerts")]
        return self.alerts.iter().map(|sink| sink.kind()).collect();
        #[cfg(not(feature = "alerts"))]
        Vec::new()
    }
}

/// As a config file with every default filled in.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |(name, setting): (&str, Setting)| match setting {
            Setting::Length(length) => format!("{name}: {}", humantime::format_duration(length)),
            Setting::Other(value) => format!("{name}: {value}"),
        };
        writeln!(f, "enable_dispatcher_stats: {}\nwatchdogs:", self.loop_stats)?;
        for (index, (group, policy)) in self.policies().enumerate() {
            let indent = if index < 2 { "  " } else { "    " };
            if index == 2 {
                writeln!(f, "  groups:")?;
            }
            writeln!(f, "{indent}{}:", key(group))?;
            for setting in thresholds(policy) {
                writeln!(f, "{indent}  {}", line(setting))?;
            }
            if !policy.actions.is_empty() {
                writeln!(f, "{indent}  actions:")?;
            }
            for settings in policy.actions.iter().map(action) {
                let fields: Vec<_> = settings.into_iter().map(line).collect();
                writeln!(f, "{indent}  - {{{}}}", fields.join(", "))?;
            }
        }
        if self.store.is_some() {
            writeln!(f, "store: \"{MASK}\"")?;
        }
        for (index, kind) in self.sink_kinds().into_iter().enumerate() {
            writeln!(f, "{}- {kind}: \"{MASK}\"", if index == 0 { "alerts:\n" } else { "" })?;
        }
        Ok(())
    }
}

/// With each duration as `<field>_ms`, where 0 means off.
impl Serialize for Config {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let object = |settings: Settings| -> Map<String, Value> {
            let field = |(name, setting): (&str, Setting)| match setting {
                Setting::Length(length) => {
                    (format!("{name}_ms"), (length.as_millis() as u64).into())
                }
                Setting::Other(value) => (name.to_owned(), value),
            };
            settings.into_iter().map(field).collect()
        };
        let groups = self.policies().map(|(group, policy)| {
            let mut fields = object(thresholds(policy));
            fields
                .insert("actions".into(), policy.actions.iter().map(action).map(object).collect());
            (key(group).to_owned(), fields.into())
        });
        json!({
            "enable_dispatcher_stats": self.loop_stats,
            "watchdogs": groups.collect::<Map<_, _>>(),
            "store": self.store.as_ref().map(|_| MASK),
            "alerts": self.sink_kinds(),
            "warnings": self.warnings(),
        })
        .serialize(serializer)
    }
}
