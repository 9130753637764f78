use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;

/// A throw-away authority, and a certificate from it for `127.0.0.1` that also serves a client.
#[derive(Clone)]
pub struct Certificates(Arc<TempDir>);

impl Certificates {
    /// Makes them with `openssl`.
    pub fn generate() -> Self {
        let directory = TempDir::new().unwrap();
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2";
        for rest in [
            "-subj /CN=authority -keyout ca.key -out ca.pem",
            "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1",
        ] {
            let mut openssl = Command::new("openssl");
            openssl.args(request.split(' ')).args(rest.split(' ')).current_dir(directory.path());
            let output = openssl.output().expect("cannot start openssl");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        Self(Arc::new(directory))
    }

    /// The authority's certificate.
    pub fn authority(&self) -> PathBuf {
        self.0.path().join("ca.pem")
    }

    /// The signed certificate.
    pub fn certificate(&self) -> PathBuf {
        self.0.path().join("server.pem")
    }

    /// The signed certificate's key.
    pub fn key(&self) -> PathBuf {
        self.0.path().join("server.key")
    }
}
