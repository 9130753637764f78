//! Who may read what.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::uri::Authority;
use http::{HeaderMap, StatusCode, header};
use subtle::ConstantTimeEq;

use crate::export::route::{Refusal, Route};
use crate::{Error, Result, Secret};

const MAX_TOKEN_BYTES: usize = 1024;

pub(super) struct Access {
    loopback: bool,
    token: Option<Secret>,
}

impl Access {
    pub fn new(listener: IpAddr, token: Option<Secret>) -> Result<Self> {
        let fits_a_header = |token: &str| {
            token.len() <= MAX_TOKEN_BYTES && token.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        };
        if token.as_ref().is_some_and(|token| !fits_a_header(token.expose())) {
            return Err(Error::new(format_args!(
                "the token must be one line of up to {MAX_TOKEN_BYTES} ASCII characters"
            )));
        }
        Ok(Self { loopback: listener.to_canonical().is_loopback(), token })
    }

    pub fn check(&self, route: &Route, headers: &HeaderMap) -> Result<(), Refusal> {
        if let (Some(token), Some(offered)) = (&self.token, offered_token(headers))
            && token.expose().as_bytes().ct_eq(&offered).into()
        {
            return Ok(());
        }
        let mut hosts = headers.get_all(header::HOST).iter();
        if self.loopback && !hosts.all(|host| cannot_be_rebound(host.as_bytes())) {
            let fault = "a loopback listener answers only to localhost or an IP address";
            return Err(Refusal(StatusCode::FORBIDDEN, fault));
        }
        match (route.is_private(), &self.token) {
            (true, Some(_)) => Err(Refusal(
                StatusCode::UNAUTHORIZED,
                "this needs the token, as a bearer token or as the password",
            )),
            (true, None) if !self.loopback => Err(Refusal(
                StatusCode::FORBIDDEN,
                "this needs a token, as the listener is not on loopback, and it was started without one",
            )),
            _ => Ok(()),
        }
    }
}

fn offered_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, value) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => {
            let pair = BASE64_STANDARD.decode(value.trim()).ok()?;
            pair.splitn(2, |&byte| byte == b':').nth(1).map(Vec::from)
        }
        _ => None,
    }
}

/// Another site can point its own name at loopback and then read us as its own origin. The browser
/// still sends that name, so only hosts that owe nothing to DNS are safe.
fn cannot_be_rebound(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let host = authority.host();
        host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}
