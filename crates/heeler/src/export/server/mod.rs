//! The listener.
//!
//! One thread moves bytes, on a runtime of its own, and never waits for an answer. Probes have a
//! second thread and everything else a third, so no scrape and no slow client is ahead of a probe.

mod access;
mod connections;
mod desk;

use std::fmt;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use super::Exporter;
use crate::watch::{lock, spawn};
use crate::{Error, Result, Secret, Watchdog};
use access::Access;
use connections::Site;
use desk::Desk;

const BACKLOG: u32 = 1024;
/// Longer than an answer under way can take.
const CLOSING_TIME: Duration = Duration::from_secs(3);

/// Serves `/healthz`, `/readyz`, `/metrics`, `/stats`, `/status` and the page at `/`.
///
/// It runs on threads of its own, so it answers while every thread of the application is blocked.
/// Dropping it closes the port.
#[must_use = "dropping a server closes its port"]
pub struct Server {
    address: SocketAddr,
    stop: Option<oneshot::Sender<()>>,
    /// Disconnects when the last thread has ended.
    stopped: Mutex<Receiver<()>>,
}

impl Server {
    /// Sets up a server on `HOST:PORT`. A bare port means loopback.
    pub fn builder(address: impl Into<String>) -> ServerBuilder {
        ServerBuilder { address: address.into(), token: None }
    }

    /// The address that it listens on, with the real port where that was given as 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop = None;
        let _ = lock(&self.stopped).recv_timeout(CLOSING_TIME);
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.address).finish()
    }
}

/// Sets up a [`Server`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    address: String,
    token: Option<Secret>,
}

impl ServerBuilder {
    /// Guards the page and `/status`. Without a token they are served only on a loopback address.
    ///
    /// Programs send it as `Authorization: Bearer`; a browser asks for it as a password.
    pub fn token(mut self, token: Secret) -> Self {
        self.token = Some(token);
        self
    }

    /// Opens the port and starts the server's threads.
    pub fn start(self, dog: &Watchdog) -> Result<Server> {
        let attempt = format!("cannot listen on {:?}", self.address);
        self.listen(dog).map_err(|error| error.context(attempt))
    }

    fn listen(self, dog: &Watchdog) -> Result<Server> {
        let address = resolve(&self.address)?;
        let access = Access::new(address.ip(), self.token)?;
        let (exporter, (running, stopped)) = (Exporter::new(dog), mpsc::channel());
        let site = Arc::new(Site {
            access,
            probes: Desk::open("probes", exporter.clone(), |_| (), running.clone())?,
            reads: Desk::open("reads", exporter, Exporter::keep_up, running.clone())?,
        });

        let ((stop, order), (report, opened)) = (oneshot::channel(), mpsc::channel());
        spawn("http", move || {
            match bind(address) {
                Ok((runtime, listener)) => runtime.block_on(async {
                    let _ = report.send(listener.local_addr());
                    tokio::select! {
                        () = connections::serve(listener, site) => {}
                        _ = order => {}
                    }
                }),
                Err(error) => drop(report.send(Err(error))),
            }
            drop(running);
        })?;
        // Made first, so that a failure too waits for the threads to let go of the watchdog.
        let mut server = Server { address, stop: Some(stop), stopped: Mutex::new(stopped) };
        server.address =
            opened.recv().map_err(Error::new)?.map_err(|error| match error.kind() {
                io::ErrorKind::AddrInUse => {
                    Error::new(format_args!("port {} is already in use", address.port()))
                }
                _ => Error::new(error),
            })?;
        Ok(server)
    }
}

fn bind(address: SocketAddr) -> io::Result<(Runtime, TcpListener)> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // For a quick restart. On Windows the same option would take the port from its owner.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    let listener = runtime.block_on(async { socket.listen(BACKLOG) })?;
    Ok((runtime, listener))
}

/// Reads `PORT` or `HOST:PORT`. A name with addresses of both kinds means its IPv4 one.
pub(super) fn resolve(address: &str) -> Result<SocketAddr> {
    if let Ok(port) = address.parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    match address.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            let found = address.to_socket_addrs().map_err(Error::new)?;
            found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| Error::new("it has no address"))
        }
        _ => Err(Error::new("write a port up to 65535 for loopback, or HOST:PORT")),
    }
}
