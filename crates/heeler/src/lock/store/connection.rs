//! One connection to one server. It has no task of its own and retries nothing.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fmt, io};

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use redis::{Cmd, FromRedisValue, RedisResult, ServerError, Value, cmd};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::address::{Address, Login, Node};
use crate::lock::report::Reporter;
use crate::lock::{Error, ErrorKind, Result};

/// Tells one run of one server from every other.
#[derive(Clone, Copy, PartialEq)]
pub struct ServerId(u64);

/// Opens connections, and holds what they all share.
pub struct Dialer {
    pub address: Address,
    pub timeout: Duration,
    pub client_id: String,
    pub reporter: Arc<Reporter>,
    /// No Sentinel with a quorum vouches for the master, so another may have replaced it unseen.
    pub may_be_cut_off: AtomicBool,
    tls: Option<TlsConnector>,
    /// Connections that have broken. Each may have been a restart.
    breaks: AtomicU64,
}

pub struct Connection {
    pub node: Node,
    /// A digest of the server's run id, if it gives that away.
    run_id: Option<u64>,
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    replies: BoxStream<'static, RedisResult<Value>>,
    unsent: Vec<u8>,
}

impl Dialer {
    pub fn new(address: Address, timeout: Duration, reporter: Arc<Reporter>) -> Result<Self> {
        let tls = address.tls.as_ref().map(super::tls::connector).transpose()?;
        let client_id = uuid::Uuid::new_v4().to_string();
        let (may_be_cut_off, breaks) = Default::default();
        Ok(Self { address, timeout, client_id, reporter, may_be_cut_off, tls, breaks })
    }

    pub fn is_cluster(&self) -> bool {
        self.address.is_cluster()
    }

    pub fn note_break(&self) {
        self.breaks.fetch_add(1, Relaxed);
    }

    pub fn server_id(&self, connection: &Connection) -> ServerId {
        ServerId(connection.run_id.unwrap_or_else(|| self.breaks.load(Relaxed)))
    }

    /// Limits `work` on `node` to the client's timeout.
    pub async fn in_time<T>(
        &self,
        node: &Node,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let outcome = tokio::time::timeout(self.timeout, work).await;
        outcome.unwrap_or_else(|_| Err(silence(node, self.timeout)))
    }

    pub async fn dial_sentinel(&self, node: &Node) -> Result<Connection> {
        self.open(node, &self.address.sentinel_login).await
    }

    pub async fn dial(&self, node: &Node) -> Result<Connection> {
        let mut connection = self.open(node, &self.address.login).await?;
        if self.address.database != 0 {
            connection.query::<()>(cmd("SELECT").arg(self.address.database)).await?;
        }
        match connection.call(cmd("INFO").arg("server")).await? {
            Value::ServerError(error) if matches!(error.code(), "NOAUTH" | "DENIED") => {
                return Err(refusal(node, &error));
            }
            Value::BulkString(info) => {
                let mut lines = info.split(|byte| *byte == b'\n');
                connection.run_id = lines.find(|line| line.starts_with(b"run_id:")).map(|line| {
                    let mut hasher = DefaultHasher::new();
                    line.hash(&mut hasher);
                    hasher.finish()
                });
            }
            _ => {}
        }
        Ok(connection)
    }

    async fn open(&self, node: &Node, login: &Login) -> Result<Connection> {
        let failed = |error| broken(node, &error);
        let socket = TcpStream::connect((&*node.host, node.port)).await.map_err(failed)?;
        socket.set_nodelay(true).map_err(failed)?;
        let mut connection = match &self.tls {
            Some(tls) => {
                let name = ServerName::try_from(node.host.to_string());
                let name = name.map_err(|error| Error::new(ErrorKind::Tls, error))?;
                let (reader, writer) =
                    tokio::io::split(tls.connect(name, socket).await.map_err(failed)?);
                Connection::new(node, reader, writer)
            }
            None => {
                let (reader, writer) = socket.into_split();
                Connection::new(node, reader, writer)
            }
        };
        if !(login.username.is_empty() && login.password.is_empty()) {
            let username = Some(&login.username).filter(|username| !username.is_empty());
            let reply = connection.call(cmd("AUTH").arg(username).arg(&login.password)).await?;
            if let Value::ServerError(error) = reply {
                if is_overloaded(&error) {
                    return Err(refusal(node, &error));
                }
                // The server's own words can quote the password.
                let fault = format_args!("{node} turned down the user name or password");
                return Err(Error::new(ErrorKind::Denied, fault));
            }
        }
        Ok(connection)
    }
}

impl Connection {
    fn new(
        node: &Node,
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        let replies = stream::unfold((reader, Default::default()), async |mut state| {
            Some((redis::parse_redis_value_async(&mut state.1, &mut state.0).await, state))
        });
        let (node, writer, replies) = (node.clone(), Box::new(writer), replies.boxed());
        Self { node, run_id: None, writer, replies, unsent: Vec::new() }
    }

    pub fn queue(&mut self, command: &Cmd) {
        command.write_packed_command(&mut self.unsent);
    }

    pub async fn flush(&mut self) -> Result<()> {
        let written = self.writer.write_all(&self.unsent).await;
        self.unsent.clear();
        written.map_err(|error| broken(&self.node, &error))?;
        self.writer.flush().await.map_err(|error| broken(&self.node, &error))
    }

    /// The next reply, which may be a [`Value::ServerError`]. Safe to cancel.
    pub async fn receive(&mut self) -> Result<Value> {
        match self.replies.next().await {
            Some(Ok(reply)) => Ok(reply),
            Some(Err(error)) if error.is_io_error() => Err(unreachable(&self.node, error)),
            // A parser's message would quote what was received, and an echo holds the password.
            _ => Err(unreachable(&self.node, "it does not answer as Redis does")),
        }
    }

    pub async fn call(&mut self, command: &Cmd) -> Result<Value> {
        self.queue(command);
        self.flush().await?;
        self.receive().await
    }

    pub async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        match self.call(command).await? {
            Value::ServerError(error) => Err(refusal(&self.node, &error)),
            reply => decode(reply),
        }
    }
}

pub fn decode<T: FromRedisValue>(reply: Value) -> Result<T> {
    T::from_redis_value(reply).map_err(|error| {
        Error::new(ErrorKind::Refused, format_args!("the store's answer makes no sense: {error}"))
    })
}

pub fn unreachable(node: &Node, cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unreachable, format_args!("{node} is unreachable: {cause}"))
}

pub fn silence(node: &Node, waited: Duration) -> Error {
    unreachable(node, format_args!("no answer within {waited:.1?}"))
}

fn broken(node: &Node, error: &io::Error) -> Error {
    match error.get_ref().filter(|cause| cause.is::<rustls::Error>()) {
        Some(cause) => Error::new(ErrorKind::Tls, format_args!("TLS with {node} failed: {cause}")),
        None => unreachable(node, error),
    }
}

fn is_overloaded(error: &ServerError) -> bool {
    error.details().is_some_and(|details| details.starts_with("max number of clients"))
}

/// Sorts a server's error by what the caller can do about it.
pub fn refusal(node: &Node, error: &ServerError) -> Error {
    let (code, details) = (error.code(), error.details().unwrap_or_default());
    let is_script_acl = ["The user executing", "ACL failure"].iter().any(|it| details.contains(it));
    let (kind, summary) = match code {
        "NOAUTH" => (ErrorKind::Denied, "needs a password"),
        "WRONGPASS" | "NOPERM" | "DENIED" => (ErrorKind::Denied, "denies permission"),
        _ if is_script_acl => (ErrorKind::Denied, "denies permission"),
        "WRONGTYPE" => (ErrorKind::WrongType, "has a key of another type under that name"),
        "NOREPLICAS" => (ErrorKind::NotReplicated, "has too few replicas"),
        "MOVED" | "ASK" => (ErrorKind::InvalidSetting, "is in a cluster: use redis+cluster://"),
        "READONLY" => (ErrorKind::Unreachable, "is not the master"),
        "LOADING" | "BUSY" | "TRYAGAIN" | "CLUSTERDOWN" | "MASTERDOWN" | "UNBLOCKED" => {
            (ErrorKind::Unreachable, "cannot serve now")
        }
        _ if is_overloaded(error) => (ErrorKind::Unreachable, "cannot serve now"),
        _ => (ErrorKind::Refused, "refused"),
    };
    Error::new(kind, format_args!("{node} {summary} ({code} {details})"))
}
