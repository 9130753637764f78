//! Headless Chromium, driven through its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::child::Process;
use testkit::{PATIENCE, wait_until};

const FLAGS: &str = "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync --no-proxy-server \
    --disable-dev-shm-usage";

pub struct Browser {
    pipe: BufReader<UnixStream>,
    session: Option<Value>,
    calls: u64,
    /// Exceptions, dialogs and breaches of the page's policy.
    pub faults: Vec<Value>,
    /// The URL of every request that the page has made.
    pub requests: Vec<String>,
    process: Process,
    _profile: TempDir,
}

impl Browser {
    /// Runs `$CHROMIUM`, or `chromium` from the path.
    pub fn open(url: &str) -> Self {
        let (profile, (ours, theirs)) = (tempfile::tempdir().unwrap(), UnixStream::pair().unwrap());
        ours.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        let mut command = Command::new("sh");
        // Chromium reads descriptor 3 and writes descriptor 4.
        command.args(["-c", r#"exec "${CHROMIUM:-chromium}" "$@" 3<&0 4>&0"#, "sh"]);
        command.args(FLAGS.split_whitespace()).stdin(OwnedFd::from(theirs));
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        // Chromium's sandbox refuses to run as root.
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let process = Process::spawn(command.arg("about:blank"));
        drop(command);

        let (pipe, faults, requests) = (BufReader::new(ours), Vec::new(), Vec::new());
        let mut browser =
            Self { pipe, session: None, calls: 0, faults, requests, process, _profile: profile };
        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": target["targetId"], "flatten": true });
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        for domain in ["Page", "Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Page.navigate", json!({ "url": url }));
        browser
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut request = json!({ "id": self.calls, "method": method, "params": params });
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        self.pipe.get_mut().write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut bytes = Vec::new();
            self.pipe.read_until(0, &mut bytes).unwrap();
            assert_eq!(bytes.pop(), Some(0), "Chromium has ended");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == self.calls {
                return message["result"].take();
            }
            let params = message["params"].take();
            match message["method"].as_str().unwrap_or_default() {
                "Runtime.exceptionThrown" | "Page.javascriptDialogOpening" => {
                    self.faults.push(params)
                }
                "Log.entryAdded" if params["entry"]["source"] == "security" => {
                    self.faults.push(params)
                }
                "Network.requestWillBeSent" => {
                    self.requests.extend(params["request"]["url"].as_str().map(str::to_owned))
                }
                _ => {}
            }
        }
    }

    pub fn eval(&mut self, expression: &str) -> Value {
        let params = json!({ "expression": expression, "returnByValue": true });
        self.call("Runtime.evaluate", params)["result"]["value"].take()
    }

    /// The text that a person sees in each match.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({selector:?})]");
        let shown =
            format!("{all}.filter(node => node.checkVisibility()).map(node => node.innerText)");
        serde_json::from_value(self.eval(&shown)).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for(&mut self, selector: &str, text: &str) {
        wait_until(&format!("{text:?} in {selector}"), || {
            self.texts(selector).iter().any(|found| found.contains(text))
        });
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium quits, with its helper processes, when the pipe closes.
        let _ = self.pipe.get_ref().shutdown(std::net::Shutdown::Both);
        if !std::thread::panicking() {
            self.process.wait();
        }
    }
}
