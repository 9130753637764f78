//! `heeler alert test`, and the `--alert` option that `heeler run` shares.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use heeler::Config;
use heeler::alert::Sink;

/// The sinks named on the command line.
#[derive(clap::Args)]
pub struct SinkArgs {
    /// Where to send alerts; may be repeated
    ///
    /// KIND is webhook, smtp, pagerduty, alertmanager, slack, dingtalk, feishu, wecom or
    /// healthchecks. Write env:VAR or @FILE in place of URL to keep it out of `ps`.
    // Parsed afterwards, because clap quotes a value that it refuses.
    #[arg(long = "alert", value_name = "KIND=URL")]
    specs: Vec<String>,
}

impl SinkArgs {
    /// Checks each sink. [`Sink::variables`] tells which environment variables held its secrets.
    pub fn sinks(&self) -> heeler::Result<Vec<Sink>> {
        self.specs.iter().map(|spec| spec.parse()).collect()
    }
}

/// Check that alerts arrive
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Send a test alert through every sink, and say which worked
    Test {
        #[command(flatten)]
        alerts: SinkArgs,
        /// Also test the sinks in this file
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Action::Test { alerts, config } = args.action;
    let config = config.map(Config::from_file).transpose()?;
    let mut sinks = config.map_or_else(Vec::new, |config| config.alerts().to_vec());
    sinks.extend(alerts.sinks()?);
    anyhow::ensure!(
        !sinks.is_empty(),
        "there is no sink to test; give --alert, or a --config with alerts"
    );

    let names = Sink::names(&sinks);
    let width = names.iter().map(String::len).max().unwrap_or(0);
    std::thread::scope(|scope| {
        let tests: Vec<_> = sinks.iter().map(|sink| scope.spawn(|| sink.test())).collect();
        let mut status = ExitCode::SUCCESS;
        for (name, test) in names.iter().zip(tests) {
            match test.join().expect("a test returns its errors") {
                Ok(()) => writeln!(io::stdout(), "{name:width$}  ok")?,
                Err(error) => {
                    status = ExitCode::FAILURE;
                    writeln!(io::stdout(), "{name:width$}  failed: {error}")?;
                }
            }
        }
        Ok(status)
    })
}
