//! `--beat http:URL` and `--beat exec:CMD`: a question that we ask, whose success is a beat.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use heeler::{Secret, format_duration};
use ureq::tls::TlsConfig;

use super::listener::Listener;
use super::pulse::Pulse;
use crate::run::guard::{Environment, Guard};

const LONGEST_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub enum Probe {
    Http { url: Secret, agent: ureq::Agent },
    Command(String),
}

impl Probe {
    pub fn http(url: &str) -> anyhow::Result<Self> {
        let url = Secret::resolve(url)?;
        let parsed = url.expose().parse::<ureq::http::Uri>().ok();
        ensure!(
            parsed.is_some_and(|url| matches!(url.scheme_str(), Some("http" | "https"))),
            "the probe's URL is not valid; write it as in http:http://127.0.0.1:8080/health"
        );
        // Only the job's own answer shows progress, and not a proxy's or another site's.
        let settings = ureq::Agent::config_builder().proxy(None).max_redirects(0);
        // As in Kubernetes: a service's certificate seldom names the address that a probe uses.
        let tls = TlsConfig::builder().disable_verification(true);
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
        let tls = tls
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let settings = settings.tls_config(tls.build());
        Ok(Self::Http { url, agent: settings.max_idle_connections(0).build().into() })
    }

    /// Asks four times in each `grace`, and gives each question the whole of it.
    ///
    /// A second question may join one that is slow, so that one lost request is not a stall.
    pub fn listen(
        self,
        grace: Duration,
        pulse: Pulse,
        environment: Environment,
    ) -> anyhow::Result<Listener> {
        let interval = (grace / 4).min(LONGEST_INTERVAL);
        Listener::start(None, move |lifeline| {
            thread::scope(|scope| {
                let mut next = Instant::now();
                while lifeline.sleep(next.saturating_duration_since(Instant::now())) {
                    next = Instant::now() + interval;
                    let (asking, answered) = mpsc::channel::<()>();
                    let _ = thread::Builder::new().spawn_scoped(scope, || {
                        let answer = self.ask(grace, &environment);
                        pulse.set_remark(
                            answer.as_ref().err().map(|why| format!("last probe: {why}")),
                        );
                        if answer.is_ok() {
                            pulse.beat();
                        }
                        drop(asking);
                    });
                    let _ = answered.recv_timeout(grace / 2);
                }
            });
        })
    }

    fn ask(&self, limit: Duration, environment: &Environment) -> anyhow::Result<()> {
        match self {
            Self::Http { url, agent } => {
                let request = agent.get(url.expose()).config().timeout_global(Some(limit)).build();
                request.call().map(drop).map_err(|error| match error {
                    ureq::Error::Timeout(_) => anyhow!("no answer in {}", format_duration(limit)),
                    error => anyhow!("{}", error.to_string().replace(url.expose(), "the URL")),
                })
            }
            Self::Command(script) => {
                let guard = Guard::spawn(&["/bin/sh", "-c", script], environment)?;
                let (status, _) = guard.capture(limit)?;
                ensure!(status.success(), "{status}");
                Ok(())
            }
        }
    }
}
