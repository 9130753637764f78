//! Real Redis and Valkey servers on free loopback ports.

mod cluster;
mod peer;
mod sentinel;
mod tls;

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use redis::{Connection, FromRedisValue, RedisResult};
use rustix::process::Signal;
use tempfile::TempDir;

pub use cluster::Cluster;
pub use peer::Peer;
pub use sentinel::Sentinels;
pub use tls::Certificates;

use crate::child::Process;
use crate::{PATIENCE, free_port, wait_for, wait_until};

/// Which server to run, and how.
#[derive(Clone)]
pub struct Setup {
    program: &'static str,
    lines: Vec<String>,
    password: Option<String>,
    tls: Option<Certificates>,
}

impl Setup {
    /// `redis-server` from the `PATH`.
    pub fn redis() -> Self {
        Self { program: "redis-server", lines: Vec::new(), password: None, tls: None }
    }

    /// `valkey-server` from the `PATH`.
    pub fn valkey() -> Self {
        Self { program: "valkey-server", ..Self::redis() }
    }

    /// Adds a line to the configuration file.
    pub fn line(mut self, line: impl Into<String>) -> Self {
        self.lines.push(line.into());
        self
    }

    /// Asks clients and replicas for a password.
    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.to_owned());
        self
    }

    /// Serves clients, replicas and peers over TLS. A plain port stays open for the test itself.
    pub fn tls(mut self, certificates: &Certificates) -> Self {
        self.tls = Some(certificates.clone());
        self
    }

    /// Starts one server.
    pub fn start(&self) -> Server {
        Server::launch(self.clone(), Role::Store)
    }

    fn url(&self, kind: &str, ports: impl Iterator<Item = u16>, path: &str) -> String {
        let hosts: Vec<_> = ports.map(|port| format!("127.0.0.1:{port}")).collect();
        let login = self.password.as_ref().map(|it| format!(":{it}@")).unwrap_or_default();
        let (scheme, query) = match &self.tls {
            Some(tls) => ("rediss", format!("?ca={}", tls.authority().display())),
            None => ("redis", String::new()),
        };
        format!("{scheme}{kind}://{login}{}{path}{query}", hosts.join(","))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Store,
    ClusterNode,
    Sentinel,
}

/// A server that saves nothing, and is killed when this is dropped.
pub struct Server {
    process: Option<Process>,
    setup: Setup,
    role: Role,
    plain_port: u16,
    tls_port: u16,
    bus_port: u16,
    directory: TempDir,
}

impl Server {
    /// Starts a standalone Redis.
    pub fn start() -> Self {
        Setup::redis().start()
    }

    fn launch(setup: Setup, role: Role) -> Self {
        let mut log = String::new();
        // Another test can take a free port before the server binds it.
        for _ in 0..5 {
            let mut server = Self {
                process: None,
                setup: setup.clone(),
                role,
                plain_port: free_port(),
                tls_port: free_port(),
                bus_port: free_port(),
                directory: TempDir::new().unwrap(),
            };
            server.write_configuration().unwrap();
            match server.run() {
                Ok(()) => return server,
                Err(output) => log = output,
            }
        }
        panic!("{} does not start:\n{log}", setup.program);
    }

    fn write_configuration(&self) -> std::io::Result<()> {
        let mut file = fs::File::create(self.directory.path().join("server.conf"))?;
        writeln!(file, "bind 127.0.0.1\nport {}", self.plain_port)?;
        if self.role != Role::Sentinel {
            writeln!(file, "save \"\"\nrepl-diskless-sync-delay 0")?;
            if let Some(password) = &self.setup.password {
                writeln!(file, "requirepass {password}\nmasterauth {password}")?;
            }
        }
        if self.role == Role::ClusterNode {
            writeln!(file, "cluster-enabled yes\ncluster-port {}", self.bus_port)?;
        }
        if let Some(tls) = &self.setup.tls {
            writeln!(file, "tls-port {}\ntls-auth-clients optional", self.tls_port)?;
            writeln!(file, "tls-replication yes\ntls-cluster yes")?;
            writeln!(file, "tls-ca-cert-file {:?}", tls.authority())?;
            writeln!(file, "tls-cert-file {:?}\ntls-key-file {:?}", tls.certificate(), tls.key())?;
        }
        writeln!(file, "{}", self.setup.lines.join("\n"))
    }

    /// Runs the server until it listens, or gives the output of one that exited.
    fn run(&mut self) -> Result<(), String> {
        let mut command = Command::new(self.setup.program);
        command.arg("server.conf").current_dir(self.directory.path()).stdin(Stdio::null());
        if self.role == Role::Sentinel {
            command.arg("--sentinel");
        }
        let mut process = Process::spawn(&mut command);
        wait_for("the server to start", || {
            let log = process.stdout();
            if log.contains("Ready to accept connections") || log.contains("Sentinel ID is") {
                return Some(Ok(()));
            }
            (!process.is_running()).then(|| Err(log + &process.stderr()))
        })?;
        self.process = Some(process);
        Ok(())
    }

    /// Starts a replica of this server, and waits until it acknowledges writes.
    pub fn start_replica(&self) -> Self {
        let replica = self.setup.clone().line(format!("replicaof 127.0.0.1 {}", self.port()));
        let replica = replica.start();
        wait_until("the replica to acknowledge", || self.has_replica());
        replica
    }

    /// Whether a replica acknowledges a write.
    fn has_replica(&self) -> bool {
        let mut probe = redis::pipe();
        probe.cmd("EVAL").arg("redis.call('publish', 'probe', '') return 0").arg(0).ignore();
        let acknowledged = probe.cmd("WAIT").arg(1).arg(50).query(&mut self.connection());
        matches!(acknowledged, Ok((1_u32..,))) && self.replication_says("online")
    }

    fn is_master(&self) -> bool {
        self.replication_says("role:master")
    }

    fn replication_says(&self, text: &str) -> bool {
        self.try_query::<String>(&["INFO", "replication"]).is_ok_and(|info| info.contains(text))
    }

    /// The port for clients: the TLS one, if there is one.
    pub fn port(&self) -> u16 {
        if self.setup.tls.is_some() { self.tls_port } else { self.plain_port }
    }

    /// The server's store URL.
    pub fn url(&self) -> String {
        self.setup.url("", [self.port()].into_iter(), "")
    }

    /// The server's process id.
    pub fn id(&self) -> u32 {
        self.process.as_ref().expect("the server is stopped").id()
    }

    /// Whether the server has been started and not stopped.
    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// A new connection.
    #[track_caller]
    pub fn connection(&self) -> Connection {
        let password = self.setup.password.as_deref().filter(|_| self.role != Role::Sentinel);
        let login = password.map(|it| format!(":{it}@")).unwrap_or_default();
        let client = redis::Client::open(format!("redis://{login}127.0.0.1:{}", self.plain_port));
        let connection = client.unwrap().get_connection_with_timeout(PATIENCE).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_query(words).unwrap_or_else(|error| panic!("{words:?} failed: {error}"))
    }

    /// Runs a command.
    pub fn try_query<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.connection())
    }

    /// Kills the server.
    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Kills the server if it runs, and starts it empty on the same port.
    pub fn restart(&mut self) {
        self.stop();
        let _ = fs::remove_file(self.directory.path().join("dump.rdb"));
        // The port may be in passing use as the local end of some connection.
        wait_until("the server to restart", || self.run().is_ok());
    }

    /// Suspends the server, leaving its sockets open.
    pub fn freeze(&mut self) {
        self.process.as_mut().unwrap().signal(Signal::STOP);
    }

    /// Resumes a frozen server.
    pub fn thaw(&mut self) {
        self.process.as_mut().unwrap().signal(Signal::CONT);
    }
}
