//! Certificates for the tests, and a webhook over HTTPS.

use std::process::Command;

use heeler::EventKind;
use heeler::alert::Sink;
use testkit::child::{Process, role, this_test_as};
use testkit::{wait_for, wait_until};

use crate::{Rig, test_error};

/// A Python server with a fresh certificate for 127.0.0.1.
pub struct TlsServer {
    pub process: Process,
    pub port: u16,
    /// The file that holds the certificate.
    pub ca: String,
    _directory: tempfile::TempDir,
}

impl TlsServer {
    /// `script` finds an `ssl` context in `tls`, and prints its port as its first line.
    pub fn start(script: &str, argument: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem \
            -out ca.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1,DNS:localhost \
            -addext basicConstraints=critical,CA:FALSE";
        let mut openssl = Command::new("openssl");
        assert!(
            Process::spawn(openssl.args(request.split(' ')).current_dir(&directory))
                .wait()
                .success()
        );
        let context = "import ssl\n\
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)\n\
            tls.load_cert_chain('ca.pem', 'key.pem')\n";
        let mut python = Command::new("/usr/bin/python3");
        python.args(["-u", "-c", &format!("{context}{script}"), argument]);
        let process = Process::spawn(python.current_dir(&directory));
        let port = wait_for("the port", || process.stdout().split_once('\n')?.0.parse().ok());
        let ca = directory.path().join("ca.pem").display().to_string();
        Self { process, port, ca, _directory: directory }
    }
}

const HTTPS: &str = "
from http.server import *
class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers['Content-Length'])))
        self.send_response(204); self.end_headers()
server = HTTPServer(('127.0.0.1', 0), Hook)
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port); server.serve_forever()
";

#[test]
fn https_goes_only_to_a_server_that_is_trusted() {
    let (server, stranger) = (TlsServer::start(HTTPS, ""), TlsServer::start(HTTPS, ""));
    let url = |server: &TlsServer, ca| format!("https://127.0.0.1:{}/#ca={ca}", server.port);
    Sink::new("webhook", &url(&server, &server.ca)).unwrap().test().unwrap();
    server.process.wait_for_text(r#""event":"test""#);
    assert!(test_error("webhook", &url(&stranger, &server.ca)).contains("certificate"));
}

/// While a library's constructor runs, glibc lets nobody start a thread or register a
/// thread-local's destructor.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[test]
fn an_alert_leaves_while_a_thread_is_stuck_in_the_loader() {
    #[allow(unsafe_code)]
    fn load_forever() {
        unsafe extern "C" {
            fn dlopen(path: *const std::ffi::c_char, flags: i32) -> *mut std::ffi::c_void;
        }
        // SAFETY: the path is a C string, and the library only sleeps.
        unsafe { dlopen(c"./stuck.so".as_ptr(), 1) };
    }
    if let Some(url) = role() {
        let rig = Rig::new(&[("webhook", &url)]);
        std::thread::spawn(load_forever);
        wait_until("the constructor", || std::fs::exists("loading").unwrap());
        rig.emit(EventKind::Failed, "job");
        return std::thread::sleep(2 * testkit::PATIENCE);
    }
    let (server, directory) = (TlsServer::start(HTTPS, ""), tempfile::tempdir().unwrap());
    let source = "#include <fcntl.h>\n#include <unistd.h>\n\
        __attribute__((constructor)) void stick(void) { creat(\"loading\", 0600); for (;;) pause(); }";
    std::fs::write(directory.path().join("stuck.c"), source).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o", "stuck.so", "stuck.c"]).current_dir(&directory);
    assert!(Process::spawn(&mut cc).wait().success());
    let url = format!("https://localhost:{}/#ca={}", server.port, server.ca);
    let _child = Process::spawn(this_test_as(&url).current_dir(&directory));
    server.process.wait_for_text(r#""event":"failed""#);
}
