//! `heeler lock`: looking at the locks in a store, and taking one away.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use heeler::Config;
use heeler::lock::Status;
use heeler::lock::blocking::Locks;
use serde_json::{Value, json};

/// A longer name pushes its own row along, and not the whole column.
const WIDEST_NAME: usize = 60;

/// List, show or release the locks in a store
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// The store: a redis:// URL, or env:VAR or @FILE to keep it out of `ps`
    #[arg(long, global = true, value_name = "URL")]
    store: Option<String>,
    /// A configuration file that names the store
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the locks that are held, by heeler or by Redisson
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Show who holds a lock, and for how long
    Show {
        /// The lock's name, without the store's prefix
        name: String,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Take a lock away from its holder, and wake its waiters
    Release {
        /// The lock's name, without the store's prefix
        name: String,
        /// Required: the holder works on until its next renewal, beside its successor
        #[arg(long)]
        force: bool,
    },
}

pub fn run(args: Args) -> Result<ExitCode> {
    let lines = match &args.action {
        Action::List { json } => {
            let held = connect(&args)?.list()?;
            match json {
                true => vec![held.iter().map(to_json).collect::<Value>().to_string()],
                false => table(&held),
            }
        }
        Action::Show { name, json } => match (connect(&args)?.lock(name).status()?, json) {
            (Some(status), true) => vec![to_json(&status).to_string()],
            (Some(status), false) => table(&[status]),
            (None, true) => vec![json!({ "name": name, "held": false }).to_string()],
            (None, false) => vec![format!("{name:?} is free")],
        },
        Action::Release { name, force } => {
            ensure!(
                *force,
                "the holder of {name:?} would work on until its next renewal, beside its \
                 successor; add --force to release the lock anyway"
            );
            match connect(&args)?.lock(name).force_release()? {
                true => vec![format!("released {name:?}")],
                false => vec![format!("{name:?} is free already")],
            }
        }
    };
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    lines.iter().try_for_each(|line| writeln!(stdout, "{line}"))?;
    stdout.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn connect(args: &Args) -> Result<Locks> {
    let config = args.config.as_ref().map(Config::from_file).transpose()?;
    let configured = config.as_ref().and_then(Config::store).map(|url| url.expose());
    let url = args.store.as_deref().or(configured);
    Ok(Locks::connect(url.context("there is no store; give --store, or a --config with a store")?)?)
}

fn to_json(status: &Status) -> Value {
    json!({
        "name": status.name,
        "held": true,
        "owner": status.owner,
        "hold_count": status.hold_count,
        "remaining_ms": status.remaining.map(|remaining| remaining.as_millis() as u64),
    })
}

fn table(held: &[Status]) -> Vec<String> {
    // Anyone who can write to the store chooses these texts, so none may steer the terminal.
    let shown = |text: &str| text.escape_debug().to_string();
    let widest = held.iter().map(|status| shown(&status.name).chars().count()).max();
    let width = widest.unwrap_or(0).clamp("NAME".len(), WIDEST_NAME);
    let row = |name: &str, remaining: &str, holds: &str, owner: &str| {
        format!("{name:width$}  {remaining:>10}  {holds:>5}  {owner}")
    };
    let rows = held.iter().map(|status| {
        let seconds = status.remaining.map(|remaining| format!("{:.1}s", remaining.as_secs_f64()));
        let (remaining, holds) = (seconds.as_deref().unwrap_or("never"), status.hold_count);
        row(&shown(&status.name), remaining, &holds.to_string(), &shown(&status.owner))
    });
    [row("NAME", "EXPIRES IN", "HOLDS", "OWNER")].into_iter().chain(rows).collect()
}
