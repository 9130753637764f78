//! Store URLs. No error quotes any part of one, since a typing slip can put a password anywhere.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use crate::lock::{Error, ErrorKind, Result};

/// One server.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Node {
    pub host: Arc<str>,
    pub port: u16,
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[derive(Debug, PartialEq)]
pub enum Layout {
    Standalone,
    Sentinel { master: String },
    Cluster { is_sharded_only: bool },
}

#[derive(Default)]
pub struct Login {
    pub username: String,
    pub password: String,
}

#[derive(Default)]
pub struct TlsFiles {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

pub struct Address {
    pub layout: Layout,
    /// The server, the Sentinels, or some nodes of the cluster. Never empty.
    pub seeds: Vec<Node>,
    pub login: Login,
    pub sentinel_login: Login,
    pub database: u32,
    pub prefix: String,
    pub tls: Option<TlsFiles>,
}

fn invalid(fault: &str) -> Error {
    Error::new(ErrorKind::InvalidSetting, fault)
}

fn decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|_| invalid("a percent-escape is not UTF-8"))?.into_owned())
}

impl Address {
    /// Splits the URL itself, since a list of hosts is beyond the standard syntax.
    pub fn parse(url: &str) -> Result<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        let (transport, layout) = scheme.split_once('+').unwrap_or((&scheme, ""));
        if !matches!((transport, layout), ("redis" | "rediss", "" | "sentinel" | "cluster")) {
            return Err(invalid(
                "it must start with redis://, redis+sentinel:// or redis+cluster:// \
                 (rediss for TLS)",
            ));
        }
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        if login.contains(['/', '?']) || rest.contains('#') {
            return Err(invalid("write / ? # and @ inside a value as %2F %3F %23 and %40"));
        }
        let (username, password) = login.split_once(':').unwrap_or((login, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));

        let (layout, default_port, database) = match layout {
            "sentinel" => {
                let (master, database) = path.split_once('/').unwrap_or((path, ""));
                (Layout::Sentinel { master: decode(master)? }, 26379, database)
            }
            "cluster" => (Layout::Cluster { is_sharded_only: false }, 6379, path),
            _ => (Layout::Standalone, 6379, path),
        };
        let database = if database.is_empty() { Ok(0) } else { database.parse() };
        let mut address = Self {
            layout,
            seeds: hosts
                .split(',')
                .map(|it| parse_node(it, default_port))
                .collect::<Result<_>>()?,
            login: Login { username: decode(username)?, password: decode(password)? },
            sentinel_login: Login::default(),
            database: database.map_err(|_| invalid("the database must be a number"))?,
            prefix: String::new(),
            tls: (transport == "rediss").then(TlsFiles::default),
        };
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or(("", ""));
            address.set(name, decode(value)?)?;
        }
        address.check()?;
        Ok(address)
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self.layout, Layout::Cluster { .. })
    }

    fn set(&mut self, option: &str, value: String) -> Result<()> {
        let is_sentinel = matches!(self.layout, Layout::Sentinel { .. });
        let is_cluster = self.is_cluster();
        match (option, &mut self.tls) {
            ("prefix", _) => self.prefix = value,
            ("channels", _) if is_cluster && value == "sharded" => {
                self.layout = Layout::Cluster { is_sharded_only: true };
            }
            ("ca", Some(tls)) => tls.ca = Some(value.into()),
            ("cert", Some(tls)) => tls.cert = Some(value.into()),
            ("key", Some(tls)) => tls.key = Some(value.into()),
            ("sentinel_username", _) if is_sentinel => self.sentinel_login.username = value,
            ("sentinel_password", _) if is_sentinel => self.sentinel_login.password = value,
            _ => {
                return Err(invalid(
                    "unknown option: there are prefix; ca, cert and key with rediss; \
                     sentinel_username and sentinel_password with +sentinel; \
                     and channels=sharded with +cluster",
                ));
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        Err(invalid(match &self.layout {
            Layout::Standalone if self.seeds.len() > 1 => {
                "several hosts need redis+sentinel:// or redis+cluster://"
            }
            Layout::Sentinel { master } if master.is_empty() => {
                "the master's name must follow the Sentinels, as in redis+sentinel://a,b/mymaster"
            }
            Layout::Cluster { .. } if self.database != 0 => "a cluster has only database 0",
            _ if self.tls.as_ref().is_some_and(|tls| tls.cert.is_some() != tls.key.is_some()) => {
                "cert and key each need the other"
            }
            _ => return Ok(()),
        }))
    }
}

fn parse_node(text: &str, default_port: u16) -> Result<Node> {
    let url =
        Url::parse(&format!("redis://{text}")).map_err(|error| invalid(&error.to_string()))?;
    let host = match url.host().ok_or_else(|| invalid("a host is missing"))? {
        Host::Ipv6(address) => address.to_string(),
        host => host.to_string(),
    };
    Ok(Node { host: host.into(), port: url.port().unwrap_or(default_port) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_part() {
        let url =
            "rediss+sentinel://app:p%2Fw@x@a,[::1]:7/main/3?prefix=a%3A&sentinel_password=s+t";
        let address = Address::parse(url).unwrap();
        let seeds: Vec<_> = address.seeds.iter().map(Node::to_string).collect();
        assert_eq!(seeds, ["a:26379", "[::1]:7"]);
        assert_eq!(address.layout, Layout::Sentinel { master: "main".into() });
        assert_eq!((&*address.login.username, &*address.login.password), ("app", "p/w@x"));
        assert_eq!((address.database, &*address.prefix), (3, "a:"));
        assert_eq!(address.sentinel_login.password, "s+t");
        assert!(address.tls.is_some());
    }

    #[test]
    fn names_the_fault_and_quotes_nothing() {
        for (url, fault) in [
            ("hunter2", "must start with redis://"),
            ("http://:hunter2@a", "must start with redis://"),
            ("redis://:hunter2@", "host is missing"),
            ("redis://user:hunter2", "invalid port"),
            ("redis://:hunter2/x@a", "%2F"),
            ("redis://a/hunter2", "database must be a number"),
            ("redis://a?password=hunter2", "unknown option"),
            ("redis://a?ca=hunter2", "with rediss"),
            ("rediss://a?cert=hunter2", "each need the other"),
            ("redis://:hunter2@a,b", "several hosts"),
            ("redis+sentinel://:hunter2@a", "master's name"),
            ("redis+cluster://:hunter2@a/1", "only database 0"),
        ] {
            let message = Address::parse(url).err().expect(url).to_string();
            assert!(message.contains(fault) && !message.contains("hunter2"), "{url}: {message}");
        }
    }

    #[rustfmt::skip]
    const PIECES: [&str; 36] = [
        "redis", "rediss", "+sentinel", "+cluster", "://", ":", "@", "/", "?", "#", "&", "=", ",",
        "[", "]", "::1", "%", "%2F", "%ff", "%00", "0", "7", "65536", "-1", "a", "b.c", " ", "\n",
        "\\", "\0", "订", "prefix=", "ca=", "cert=", "channels=sharded", "sentinel_password=",
    ];

    fn jumble(rng: &mut fastrand::Rng) -> String {
        (0..rng.u8(..6)).filter_map(|_| rng.choice(PIECES)).collect()
    }

    fn scheme(rng: &mut fastrand::Rng) -> &'static str {
        rng.choice(["redis", "rediss", "redis+sentinel", "rediss+cluster"]).unwrap()
    }

    /// Hosts and the master's name appear in later errors, so no part of a password may land there.
    #[test]
    fn seeded_urls_never_panic_or_show_their_password() {
        let mut accepted = 0;
        for seed in 0..testkit::rounds(20_000).max(1000) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let [user, before, after, host, rest] = [(); 5].map(|()| jumble(rng));
            let url = format!("{}://{user}:{before}hunter2{after}@a{host}/{rest}", scheme(rng));
            let shown = match Address::parse(&url) {
                Ok(address) => {
                    accepted += 1;
                    assert!(address.seeds.iter().all(|seed| !seed.host.is_empty()), "{url:?}");
                    format!("{:?} {:?} {}", address.seeds, address.layout, address.prefix)
                }
                Err(error) => error.to_string(),
            };
            assert!(!shown.contains("hunter2"), "{url:?}: {shown}");
            let _ = Address::parse(&[jumble(rng), jumble(rng), jumble(rng)].concat());
        }
        assert!(accepted > 0);
    }

    #[test]
    fn seeded_values_survive_percent_encoding() {
        use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
        for seed in 0..testkit::rounds(2_000) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let values = [(); 3].map(|()| jumble(rng));
            let [user, password, prefix] =
                values.each_ref().map(|value| utf8_percent_encode(value, NON_ALPHANUMERIC));
            let url = format!("{}://{user}:{password}@a/0?prefix={prefix}", scheme(rng));
            let Address { login, prefix, .. } = Address::parse(&url).unwrap();
            assert_eq!([login.username, login.password, prefix], values, "{url}");
        }
    }
}
