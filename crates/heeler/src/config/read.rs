//! What the fields of a config file mean.

use std::path::Path;
use std::time::Duration;

use super::node::{Document, Node};
use super::{Config, actions, check_group_name};
use crate::text::{check_duration, read_text};
use crate::{Error, Policy, Result, Secret, parse_duration};

const MAX_BYTES: u64 = 1 << 20;

impl Config {
    /// Reads a YAML or JSON file of up to 1 MiB. A refusal names the file, the line and the field.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = read_text(path, MAX_BYTES).map_err(|error| error.context("cannot read it"));
        text.and_then(|text| text.parse()).map_err(|error| error.context(path.display()))
    }
}

/// Reads the text of a config file.
impl std::str::FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() as u64 > MAX_BYTES {
            return Err(Error::new(format_args!("it is larger than {MAX_BYTES} bytes")));
        }
        let document = Document::parse(text)?;
        let root = document.root();
        let [watchdogs, watchdog, stats, store, alerts] =
            root.fields(["watchdogs", "watchdog", "enable_dispatcher_stats", "store", "alerts"])?;
        let mut config = Self::default();
        match (watchdogs, watchdog) {
            (Some(_), Some(old)) => {
                return Err(old.refuse("it cannot stand beside watchdogs; keep only watchdogs"));
            }
            (Some(watchdogs), None) => read_groups(&watchdogs, &mut config)?,
            // Envoy's older spelling, which sets both groups alike.
            (None, Some(both)) => {
                config = config.main_thread(policy(&both)?).workers(policy(&both)?)
            }
            (None, None) => {}
        }
        config.loop_stats = stats.as_ref().map_or(Ok(false), truth)?;
        config.store = store.as_ref().map(read_store).transpose()?;
        if let Some(alerts) = alerts {
            #[cfg(feature = "alerts")]
            for item in alerts.items()? {
                config.alerts.push(read_sink(&item)?);
            }
            #[cfg(not(feature = "alerts"))]
            return Err(alerts.refuse("this program was built without heeler's alerts feature"));
        }
        root.blame(config.check())?;
        Ok(config)
    }
}

fn read_groups(watchdogs: &Node<'_>, config: &mut Config) -> Result<()> {
    let [main_thread, workers, groups] =
        watchdogs.fields(["main_thread_watchdog", "worker_watchdog", "groups"])?;
    config.main_thread = main_thread.as_ref().map(policy).transpose()?.unwrap_or_default();
    config.workers = workers.as_ref().map(policy).transpose()?.unwrap_or_default();
    for (name, group) in groups.map(|groups| groups.entries()).transpose()?.unwrap_or_default() {
        group.blame(check_group_name(name))?;
        if config.groups.insert(name.to_owned(), policy(&group)?).is_some() {
            return Err(group.refuse("there are two groups of this name; keep one"));
        }
    }
    Ok(())
}

fn policy(node: &Node<'_>) -> Result<Policy> {
    let [miss, stall, kill, jitter, multikill, threshold, actions] = node.fields([
        "miss_timeout",
        "megamiss_timeout",
        "kill_timeout",
        "max_kill_timeout_jitter",
        "multikill_timeout",
        "multikill_threshold",
        "actions",
    ])?;
    let mut policy = Policy::default();
    for (node, setting) in [(miss, &mut policy.miss), (stall, &mut policy.stall)] {
        let Some(node) = node else { continue };
        *setting = duration(&node)?;
        if setting.is_zero() {
            return Err(node.refuse("zero does not turn it off; write a limit such as 200ms"));
        }
    }
    policy.kill = duration_or(kill, Duration::ZERO)?;
    policy.kill_jitter = duration_or(jitter, Duration::ZERO)?;
    policy.multikill = duration_or(multikill, Duration::ZERO)?;
    policy.multikill_percent = threshold.as_ref().map_or(Ok(0.0), percent)?;
    for item in actions.map(|actions| actions.items()).transpose()?.unwrap_or_default() {
        policy.actions.push(actions::read(&item)?);
    }
    node.blame(policy.check())?;
    Ok(policy)
}

pub(super) fn duration_or(node: Option<Node<'_>>, default: Duration) -> Result<Duration> {
    node.as_ref().map_or(Ok(default), duration)
}

fn duration(node: &Node<'_>) -> Result<Duration> {
    if !node.is_map() {
        return node.blame(parse_duration(node.text()?));
    }
    let [seconds, nanos] = node.fields(["seconds", "nanos"])?;
    let seconds = seconds.map_or(Ok(0), |seconds| whole_number(&seconds, u32::MAX))?;
    let nanos = nanos.map_or(Ok(0), |nanos| whole_number(&nanos, 999_999_999))?;
    match Duration::new(seconds.into(), nanos) {
        Duration::ZERO => Ok(Duration::ZERO),
        duration => node.blame(check_duration("the duration", duration)),
    }
}

pub(super) fn whole_number(node: &Node<'_>, most: u32) -> Result<u32> {
    let text = node.text()?;
    let number = text.parse().ok().filter(|&number| number <= most);
    number
        .ok_or_else(|| node.refuse(format_args!("{text:?} is not a whole number from 0 to {most}")))
}

fn percent(node: &Node<'_>) -> Result<f64> {
    if node.is_map() {
        let [value] = node.fields(["value"])?;
        return value.as_ref().map_or(Ok(0.0), percent);
    }
    let text = node.text()?;
    let number = text.strip_suffix('%').unwrap_or(text).trim_end().parse();
    let number = number.map_err(|_| {
        node.refuse(format_args!("{text:?} is not a percentage; write 50 or 12.5%"))
    })?;
    node.blame(Policy::check_percent(number))
}

fn truth(node: &Node<'_>) -> Result<bool> {
    let text = node.text()?;
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(node.refuse(format_args!("{text:?} is not a truth value; write true or false"))),
    }
}

fn read_store(node: &Node<'_>) -> Result<Secret> {
    let url = node.blame(Secret::resolve(node.text()?))?;
    #[cfg(feature = "lock")]
    crate::lock::Locks::builder(url.expose()).build().map_err(|error| node.refuse(error))?;
    Ok(url)
}

#[cfg(feature = "alerts")]
fn read_sink(item: &Node<'_>) -> Result<crate::alert::Sink> {
    match item.entries()?.as_slice() {
        [(kind, target)] => target.blame(crate::alert::Sink::new(kind, target.text()?)),
        _ => {
            Err(item.refuse("write each sink as its own item, such as \"- slack: env:SLACK_URL\""))
        }
    }
}
