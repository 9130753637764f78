//! What can be asked of the store, and how a run of like requests becomes one script call.

use std::sync::{Arc, LazyLock};

use redis::{Cmd, RedisWrite};

use super::connection::Dialer;
use super::key::{Companion, Key};

/// One try at a lock. With the client's id it makes an owner that the store has never seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim(pub(super) u64);

/// Whose hold a release removes.
#[derive(Clone)]
pub enum Owner {
    Own(Claim),
    Other(Arc<str>),
    Nobody,
}

#[derive(Clone)]
pub struct Request {
    pub key: Key,
    pub action: Action,
}

/// Each is safe to send twice. The scripts describe the outcomes.
#[derive(Clone)]
pub enum Action {
    Release { owner: Owner, announces: bool },
    Renew { claim: Claim, millis: u64 },
    Recount { claim: Claim, millis: u64, count: usize },
    Acquire { claim: Claim, millis: u64 },
    Fence { claim: Claim, millis: u64 },
    Inspect,
    Mark { ends_millis: Option<u64> },
}

pub struct Script {
    /// Its place in a batch. Releases go first, so that acquisitions behind them can succeed.
    pub rank: u8,
    source: &'static str,
    hash: LazyLock<String>,
}

macro_rules! script {
    ($rank:literal, $($file:literal),+) => {{
        const SOURCE: &str = concat!($(include_str!(concat!("scripts/", $file, ".lua"))),+);
        static SCRIPT: Script = Script {
            rank: $rank,
            source: SOURCE,
            hash: LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned()),
        };
        &SCRIPT
    }};
}

impl Action {
    pub fn script(&self) -> &'static Script {
        match self {
            Self::Release { .. } => script!(0, "common", "release"),
            Self::Renew { .. } => script!(1, "common", "extend", "renew"),
            Self::Recount { .. } => script!(2, "common", "extend", "recount"),
            Self::Acquire { .. } => script!(3, "common", "extend", "take", "acquire"),
            Self::Fence { .. } => script!(4, "common", "extend", "take", "fence"),
            Self::Inspect => script!(5, "common", "inspect"),
            Self::Mark { .. } => script!(6, "common", "mark"),
        }
    }

    /// The claim that this may put in the store.
    pub fn new_claim(&self) -> Option<Claim> {
        match *self {
            Self::Acquire { claim, .. } | Self::Fence { claim, millis: 1.. } => Some(claim),
            _ => None,
        }
    }

    /// Whether `outcome` is of a write that must survive a failover.
    pub fn needs_replicas(&self, outcome: &redis::Value) -> bool {
        matches!(
            (self, outcome),
            (Self::Acquire { .. }, redis::Value::Nil)
                | (Self::Fence { .. }, redis::Value::BulkString(_))
                | (Self::Mark { ends_millis: Some(_) }, redis::Value::Array(_))
        )
    }
}

/// Builds script calls, reusing its buffers.
#[derive(Default)]
pub struct Encoder {
    command: Cmd,
    scratch: String,
}

impl Encoder {
    /// One call for `requests`, which share a script. `with_source` also caches it on the server.
    pub fn encode<'a>(
        &mut self,
        requests: impl ExactSizeIterator<Item = &'a Request> + Clone,
        with_source: bool,
        dialer: &Dialer,
    ) -> &Cmd {
        self.command.clear();
        let Some(first) = requests.clone().next() else { return &self.command };
        let script = first.action.script();
        let has_counters = matches!(first.action, Action::Fence { .. });
        match with_source {
            true => self.command.arg("EVAL").arg(script.source),
            false => self.command.arg("EVALSHA").arg(&*script.hash),
        };
        self.command.arg(requests.len() * if has_counters { 2 } else { 1 });
        for Request { key, .. } in requests.clone() {
            self.command.arg(key.text());
            if has_counters {
                self.companion(key.counter());
            }
        }
        for request in requests {
            self.arguments(request, &dialer.client_id);
        }
        if matches!(first.action, Action::Release { .. }) {
            self.command.arg(dialer.is_cluster());
        }
        &self.command
    }

    fn arguments(&mut self, request: &Request, client_id: &str) {
        match &request.action {
            Action::Release { owner, announces } => {
                match owner {
                    Owner::Own(claim) => self.owner(client_id, *claim),
                    Owner::Other(text) => self.command.arg(&**text),
                    Owner::Nobody => self.command.arg(""),
                };
                match announces {
                    true => self.companion(request.key.channel()),
                    false => self.command.arg(""),
                }
            }
            Action::Renew { claim, millis }
            | Action::Acquire { claim, millis }
            | Action::Fence { claim, millis } => self.owner(client_id, *claim).arg(millis),
            Action::Recount { claim, millis, count } => {
                self.owner(client_id, *claim).arg(millis).arg(count)
            }
            Action::Mark { ends_millis: Some(millis) } => self.command.arg(millis),
            Action::Mark { ends_millis: None } => self.command.arg(""),
            Action::Inspect => return,
        };
    }

    fn owner(&mut self, client_id: &str, claim: Claim) -> &mut Cmd {
        self.command.write_arg_fmt(owner_text(client_id, claim));
        &mut self.command
    }

    fn companion(&mut self, name: Companion<'_>) -> &mut Cmd {
        self.scratch.clear();
        self.scratch.extend(name.parts());
        self.command.arg(&self.scratch)
    }
}

/// The hash field of a claim, in Redisson's form.
pub fn owner_text(client_id: &str, claim: Claim) -> impl std::fmt::Display {
    struct Text<'a>(&'a str, u64);

    impl std::fmt::Display for Text<'_> {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "{}:{}", self.0, self.1)
        }
    }
    Text(client_id, claim.0)
}
