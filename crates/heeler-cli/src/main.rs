//! The `heeler` command.

mod alert;
mod check;
mod inspect;
mod lock;
mod run;
mod status;
mod usage;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Notices when work stops making progress, says where and why, tells someone, and hands the
/// work's lock to a standby.
#[derive(Parser)]
#[command(name = "heeler", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Args>),
    Beat(run::BeatArgs),
    Inspect(inspect::Args),
    Status(status::Args),
    Lock(lock::Args),
    Alert(alert::Args),
    Check(check::Args),
    /// Print a shell's completion script
    Completions {
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    if run::is_guard() {
        return conclude(run::guard(), ExitCode::FAILURE);
    }
    let cli = match usage::parse::<Cli>() {
        Ok(cli) => cli,
        // The low exit statuses of `run` belong to its child.
        Err(error) if error.use_stderr() && std::env::args_os().nth(1) == Some("run".into()) => {
            let _ = error.print();
            return ExitCode::from(run::OWN_ERROR);
        }
        Err(error) => error.exit(),
    };
    let failure = match cli.command {
        Command::Run(_) => ExitCode::from(run::OWN_ERROR),
        _ => ExitCode::FAILURE,
    };
    let outcome = match cli.command {
        Command::Run(args) => run::run(*args),
        Command::Beat(args) => run::beat(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Status(args) => status::run(args),
        Command::Lock(args) => lock::run(args),
        Command::Alert(args) => alert::run(args),
        Command::Check(args) => check::run(args),
        Command::Completions { shell } => print_completions(shell),
    };
    conclude(outcome, failure)
}

fn conclude(outcome: anyhow::Result<ExitCode>, failure: ExitCode) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        let reader_left = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        if !reader_left {
            let _ = writeln!(io::stderr(), "heeler: {error:#}");
        }
        failure
    })
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "heeler", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
