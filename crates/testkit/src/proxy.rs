//! A loopback TCP relay that a test can hold, cut, swallow or slow down.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// Relays connections to a loopback port until it is dropped.
pub struct Proxy {
    port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    mode: Mode,
    /// Text whose next appearance in a request costs that request its reply.
    cut_after: Option<Vec<u8>>,
    replies_held: usize,
    replies_cut: usize,
    sockets: Vec<TcpStream>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Relay,
    HoldReplies,
    Swallow,
    Closed,
}

impl Proxy {
    /// Starts relaying to `target_port`.
    pub fn start(target_port: u16) -> Self {
        Self::with_delay(target_port, Duration::ZERO)
    }

    /// The same, with `delay` added to each round trip.
    pub fn with_delay(target_port: u16, delay: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let shared = Arc::clone(&proxy.shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if shared.state.lock().unwrap().mode == Mode::Closed {
                    return;
                }
                if let Ok(server) = TcpStream::connect(("127.0.0.1", target_port)) {
                    shared.join(client, server, delay);
                }
            }
        });
        proxy
    }

    /// The port to connect to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The store URL of a plain Redis behind the proxy.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Discards all traffic, and leaves the sockets open.
    pub fn swallow(&self) {
        self.set_mode(Mode::Swallow);
    }

    /// Passes requests on, and keeps their replies back until [`Proxy::resume`].
    pub fn hold_replies(&self) {
        self.set_mode(Mode::HoldReplies);
    }

    /// Relays again. Connections that may have lost bytes are cut, as TCP never leaves a gap.
    pub fn resume(&self) {
        self.set_mode(Mode::Relay);
    }

    /// Closes the connections that are open now.
    pub fn cut(&self) {
        self.shared.state.lock().unwrap().cut();
    }

    /// Passes on the next request that contains `text`, and closes its connection on the reply.
    pub fn cut_reply_to(&self, text: &str) {
        self.shared.state.lock().unwrap().cut_after = Some(text.into());
    }

    /// How many replies have been kept back.
    pub fn replies_held(&self) -> usize {
        self.shared.state.lock().unwrap().replies_held
    }

    /// How many replies [`Proxy::cut_reply_to`] has cut.
    pub fn replies_cut(&self) -> usize {
        self.shared.state.lock().unwrap().replies_cut
    }

    fn set_mode(&self, mode: Mode) {
        let mut state = self.shared.state.lock().unwrap();
        if mode == Mode::Closed || (state.mode == Mode::Swallow && mode != Mode::Swallow) {
            state.cut();
        }
        state.mode = mode;
        self.shared.changed.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.set_mode(Mode::Closed);
        // Wakes the accepting thread.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl State {
    fn cut(&mut self) {
        for socket in self.sockets.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl Shared {
    fn join(self: &Arc<Self>, client: TcpStream, server: TcpStream, delay: Duration) {
        let copy = |socket: &TcpStream| socket.try_clone().unwrap();
        self.state.lock().unwrap().sockets.extend([copy(&client), copy(&server)]);
        let doomed = Arc::new(Mutex::new(false));

        let (shared, doom) = (Arc::clone(self), Arc::clone(&doomed));
        relay(copy(&client), copy(&server), Duration::ZERO, move |request| {
            let mut state = shared.state.lock().unwrap();
            let matches = |text: &mut Vec<u8>| request.windows(text.len()).any(|it| it == *text);
            if state.cut_after.take_if(matches).is_some() {
                *doom.lock().unwrap() = true;
            }
            Some(state.mode != Mode::Swallow)
        });

        let shared = Arc::clone(self);
        relay(server, client, delay, move |_| {
            let mut state = shared.state.lock().unwrap();
            if *doomed.lock().unwrap() {
                state.replies_cut += 1;
                return None;
            }
            state.replies_held += usize::from(state.mode == Mode::HoldReplies);
            let state = shared.changed.wait_while(state, |it| it.mode == Mode::HoldReplies);
            Some(state.unwrap().mode != Mode::Swallow)
        });
    }
}

/// Copies each chunk for which `passes` is true, and closes both ends when it gives `None`.
fn relay(
    mut from: TcpStream,
    to: TcpStream,
    delay: Duration,
    passes: impl Fn(&[u8]) -> Option<bool> + Send + 'static,
) {
    thread::spawn(move || {
        let _ = to.set_nodelay(true);
        let (delayed, due) = mpsc::channel::<(Instant, Vec<u8>)>();
        thread::scope(|scope| {
            // A thread of its own keeps one chunk's delay from adding to the next one's.
            scope.spawn(|| {
                due.into_iter().try_for_each(|(at, chunk)| {
                    thread::sleep(at.saturating_duration_since(Instant::now()));
                    (&to).write_all(&chunk)
                })
            });
            let forward = |chunk: &[u8]| match delay {
                Duration::ZERO => (&to).write_all(chunk).is_ok(),
                _ => delayed.send((Instant::now() + delay, chunk.to_vec())).is_ok(),
            };
            let mut buffer = [0; 16384];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                match passes(&buffer[..length]) {
                    Some(true) if forward(&buffer[..length]) => {}
                    Some(false) => {}
                    _ => break,
                }
            }
            drop(delayed);
        });
        let _ = to.shutdown(Shutdown::Both);
        let _ = from.shutdown(Shutdown::Both);
    });
}
