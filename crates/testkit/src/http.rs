//! A loopback HTTP server that records what it is sent.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use serde_json::Value;
use tiny_http::{Header, Response, Server};

/// One request, as it arrived.
#[derive(Clone, Debug)]
pub struct Request {
    /// When its body had been read.
    pub arrived: Instant,
    /// `GET`, `POST` and so on.
    pub method: String,
    /// The path and query.
    pub target: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    /// The body, which must be UTF-8.
    pub body: String,
}

impl Request {
    /// The body as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// The value of the header with this lower-case name.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

/// How to answer a request.
pub enum Reply {
    /// A status, a body and perhaps one header.
    Send(u16, String, Option<(&'static str, String)>),
    /// Keep the connection open and never answer.
    Hang,
}

impl Reply {
    /// A status and a body.
    pub fn new(status: u16, body: impl ToString) -> Self {
        Self::Send(status, body.to_string(), None)
    }
}

/// A server on a port of its own, which stops when this is dropped.
pub struct Recorder {
    server: Arc<Server>,
    requests: Arc<Mutex<Vec<Request>>>,
    thread: Option<JoinHandle<()>>,
}

impl Recorder {
    /// Answers every request with 200 `ok`.
    pub fn start() -> Self {
        Self::answering(|_| Reply::new(200, "ok"))
    }

    /// Answers as `answer` says, one request at a time.
    pub fn answering(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let (incoming, log) = (Arc::clone(&server), Arc::clone(&requests));
        let thread = std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut exchange in incoming.incoming_requests() {
                let Some(request) = read(&mut exchange) else { continue };
                let reply = answer(&request);
                log.lock().unwrap().push(request);
                let Reply::Send(status, body, header) = reply else {
                    unanswered.push(exchange);
                    continue;
                };
                let mut response = Response::from_string(body).with_status_code(status);
                if let Some((name, value)) = header {
                    response.add_header(Header::from_bytes(name, value).unwrap());
                }
                let _ = exchange.respond(response);
            }
        });
        Self { server, requests, thread: Some(thread) }
    }

    /// `http://127.0.0.1:PORT` followed by `target`.
    pub fn url(&self, target: &str) -> String {
        format!("http://{}{target}", self.server.server_addr())
    }

    /// Every request so far, oldest first.
    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// Waits until at least `count` requests have arrived, and returns them all.
    #[track_caller]
    pub fn wait_for_requests(&self, count: usize) -> Vec<Request> {
        crate::wait_until(&format!("{count} requests"), || {
            self.requests.lock().unwrap().len() >= count
        });
        self.requests()
    }

    /// Waits for a JSON object whose `event` is `word`, as a webhook is sent.
    #[track_caller]
    pub fn wait_for_event(&self, word: &str) -> Value {
        crate::wait_for(&format!("a {word:?} webhook"), || {
            self.requests().iter().map(Request::json).find(|object| object["event"] == word)
        })
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.server.unblock();
        let outcome = self.thread.take().map(JoinHandle::join);
        if matches!(outcome, Some(Err(_))) && !std::thread::panicking() {
            panic!("the server's `answer` panicked");
        }
    }
}

/// `None` when the client left part-way through its body.
fn read(exchange: &mut tiny_http::Request) -> Option<Request> {
    let mut body = Vec::new();
    exchange.as_reader().read_to_end(&mut body).ok()?;
    let field = |header: &Header| header.field.to_string().to_lowercase();
    Some(Request {
        arrived: Instant::now(),
        method: exchange.method().to_string(),
        target: exchange.url().to_owned(),
        headers: exchange.headers().iter().map(|h| (field(h), h.value.to_string())).collect(),
        body: String::from_utf8(body).unwrap(),
    })
}
