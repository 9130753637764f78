//! Actions in a config file, in Envoy's spelling and in the short one.

use super::node::Node;
use super::read::{duration_or, whole_number};
use crate::watch::action::{ABORT_WAIT, BACKTRACE_COOLDOWN, MAX_PROFILES, PROFILE_LENGTH};
use crate::{Action, EventKind, Result};

/// In the order of Envoy's numbers for them, which start at 1.
pub(super) const EVENTS: [(&str, EventKind); 4] = [
    ("kill", EventKind::Kill),
    ("multikill", EventKind::Multikill),
    ("megamiss", EventKind::Stall),
    ("miss", EventKind::Miss),
];

const ENVOY_TYPES: [(&str, &str); 3] = [
    ("abort", "envoy.watchdog.v3.AbortActionConfig"),
    ("backtrace", "envoy.extensions.watchdog.backtrace_action.v3.BacktraceActionConfig"),
    ("profile", "envoy.extensions.watchdog.profile_action.v3.ProfileActionConfig"),
];

pub(super) fn read(item: &Node<'_>) -> Result<(EventKind, Action)> {
    let run = item.entries()?.into_iter().find(|(key, _)| *key == "run");
    let (event, action) = if let Some((_, run)) = run {
        built_in(&run, run.text()?, item, ["event", "run"])?
    } else {
        let [event, config, custom, _] = item.fields(["event", "config", "custom", "run"])?;
        let action = match (config, custom) {
            (Some(config), None) => envoy_action(&config)?,
            (None, Some(name)) => Action::custom(name.text()?),
            _ => {
                return Err(item.refuse(
                    "it needs exactly one of \"run: backtrace\" (or profile, abort), \
                     \"custom: NAME\" and Envoy's \"config\"",
                ));
            }
        };
        (event, action)
    };
    item.blame(action.check())?;
    let event = event.ok_or_else(|| {
        item.refuse("it has no event, so it would never run; add \"event: miss\" or another")
    })?;
    Ok((event_kind(&event)?, action))
}

fn event_kind(node: &Node<'_>) -> Result<EventKind> {
    let text = node.text()?;
    let name = text.to_lowercase();
    let name = if name == "stall" { "megamiss" } else { &name };
    let mut events = EVENTS.into_iter().zip(1..);
    let found = events.find(|((known, _), number)| name == *known || name.parse() == Ok(*number));
    found.map(|((_, kind), _)| kind).ok_or_else(|| {
        node.refuse(format_args!(
            "{text:?} is not an event; write MISS, MEGAMISS, MULTIKILL or KILL"
        ))
    })
}

fn envoy_action(config: &Node<'_>) -> Result<Action> {
    // The name is a free label, and the type picks the action.
    let [_, typed] = config.fields(["name", "typed_config"])?;
    let mend = "add it, or replace config with \"run: backtrace\" (or profile, abort)";
    let typed =
        typed.ok_or_else(|| config.refuse(format_args!("it has no typed_config; {mend}")))?;
    let url = typed.entries()?.into_iter().find(|(key, _)| *key == "@type");
    let (_, url) = url.ok_or_else(|| typed.refuse(format_args!("it has no \"@type\"; {mend}")))?;
    let message = url.text()?.rsplit('/').next().unwrap_or_default();
    let Some((name, _)) = ENVOY_TYPES.into_iter().find(|&(_, known)| known == message) else {
        return Err(url.refuse(format_args!(
            "{message:?} is not an action; write type.googleapis.com/ and one of {}, or replace \
             config with \"custom: NAME\" for an action of your own",
            ENVOY_TYPES.map(|(_, known)| known).join(", ")
        )));
    };
    Ok(built_in(&url, name, &typed, ["@type", "@type"])?.1)
}

/// Reads a built-in action from `options`, where its settings stand beside the fields `around`.
/// It also returns the first of those.
fn built_in<'a>(
    named_at: &Node<'_>,
    name: &str,
    options: &Node<'a>,
    [first, second]: [&str; 2],
) -> Result<(Option<Node<'a>>, Action)> {
    match name.to_lowercase().as_str() {
        "abort" => {
            let [first, _, wait] = options.fields([first, second, "wait_duration"])?;
            Ok((first, Action::abort_after(duration_or(wait, ABORT_WAIT)?)))
        }
        "backtrace" => {
            let [first, _, cooldown] = options.fields([first, second, "cooldown_duration"])?;
            Ok((first, Action::backtrace_every(duration_or(cooldown, BACKTRACE_COOLDOWN)?)))
        }
        "profile" => {
            let [first, _, path, length, most] = options.fields([
                first,
                second,
                "profile_path",
                "profile_duration",
                "max_profiles",
            ])?;
            let path =
                path.ok_or_else(|| options.refuse("add profile_path, the directory to write to"))?;
            let length = duration_or(length, PROFILE_LENGTH)?;
            let most = match most.map_or(Ok(0), |most| whole_number(&most, 1_000_000))? {
                0 => MAX_PROFILES,
                most => most,
            };
            Ok((first, Action::profile_with(path.text()?, length, most)))
        }
        _ => Err(named_at.refuse(format_args!(
            "{name:?} is not built in; write backtrace, profile or abort, or \"custom: NAME\" for \
             an action of your own"
        ))),
    }
}
