//! `heeler check`

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use heeler::Config;

/// Check a config file, and print its effective settings with secrets masked
#[derive(clap::Args)]
pub struct Args {
    /// A YAML or JSON file
    file: PathBuf,
    /// Print JSON, with durations in milliseconds and 0 for off
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = Config::from_file(&args.file)?;
    for warning in config.warnings() {
        writeln!(io::stderr(), "heeler: warning: {}: {warning}", args.file.display())?;
    }
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&config)?)?;
    } else {
        write!(io::stdout(), "{config}")?;
    }
    Ok(ExitCode::SUCCESS)
}
