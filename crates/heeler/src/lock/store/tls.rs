//! TLS settings.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use super::address::TlsFiles;
use crate::lock::{Error, ErrorKind, Result};

/// Names its crypto provider, as the process-wide default is the application's to choose.
pub fn connector(files: &TlsFiles) -> Result<TlsConnector> {
    let authorities = match &files.ca {
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities);
    if roots.is_empty() {
        return Err(fault("no certificate authority was found: name a PEM file with ?ca=FILE"));
    }
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider);
    let builder = builder.with_safe_default_protocol_versions().map_err(fault)?;
    let builder = builder.with_root_certificates(roots);
    let config = match files.cert.as_ref().zip(files.key.as_ref()) {
        Some((cert, key)) => {
            let key = PrivateKeyDer::from_pem_file(key).map_err(unreadable(key))?;
            builder.with_client_auth_cert(certificates(cert)?, key).map_err(fault)?
        }
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(unreadable(path))
}

fn unreadable(path: &Path) -> impl FnOnce(pem::Error) -> Error {
    move |error| match error {
        pem::Error::Io(error) => fault(format_args!("cannot read {path:?}: {error}")),
        // The parser's message can quote a whole private key that has lost its line breaks.
        _ => fault(format_args!("{path:?} is not a PEM file of the right kind")),
    }
}

fn fault(message: impl Display) -> Error {
    Error::new(ErrorKind::Tls, message)
}
