//! What can be asked of the store, and how a run of like requests becomes one script call.

use std::sync::{Arc, LazyLock};

use redis::{Cmd, RedisWrite};

use super::address::Layout;
use super::claim::Claim;
use super::connection::Dialer;
use super::key::Key;

/// Whose hold a release removes.
#[derive(Clone, PartialEq)]
pub enum Holder {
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
#[derive(Clone, PartialEq)]
pub enum Action {
    Release { owner: Holder, announces: bool },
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

impl Request {
    fn has_terms_of(&self, other: &Self) -> bool {
        self.action == other.action && self.key.has_brace() == other.key.has_brace()
    }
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

    /// Whether `outcome` gives a hold more time.
    pub fn extends(&self, outcome: &redis::Value) -> bool {
        matches!(self, Self::Renew { millis: 1.., .. } | Self::Recount { millis: 1.., .. })
            && *outcome == redis::Value::Nil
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

/// Builds script calls, reusing its buffer.
#[derive(Default)]
pub struct Encoder {
    command: Cmd,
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
        }
        for Request { key, .. } in requests.clone().filter(|_| has_counters) {
            self.command.write_arg_fmt(key.counter());
        }
        let mut requests = requests.peekable();
        while let Some(first) = requests.next() {
            let alike = std::iter::from_fn(|| requests.next_if(|it| it.has_terms_of(first)));
            self.command.arg(1 + alike.count());
            self.terms(first, dialer);
        }
        &self.command
    }

    fn terms(&mut self, request: &Request, dialer: &Dialer) {
        let client_id = &dialer.client_id;
        match &request.action {
            Action::Release { owner, announces } => {
                match owner {
                    Holder::Own(claim) => self.owner(client_id, *claim),
                    Holder::Other(text) => self.command.arg(&**text),
                    Holder::Nobody => self.command.arg(""),
                };
                self.command.arg(match dialer.address.layout {
                    _ if !announces => "none",
                    Layout::Cluster { is_sharded_only: true } => "sharded",
                    Layout::Cluster { .. } => "both",
                    _ => "classic",
                });
                let [family, open, _, close] = request.key.channel().parts();
                self.command.write_arg_fmt(format_args!("{family}{open}"));
                self.command.arg(close)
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
        self.command.arg(owner_text(client_id, claim))
    }
}

/// The hash field of a claim, in Redisson's form.
pub fn owner_text(client_id: &str, Claim(number): Claim) -> String {
    format!("{client_id}:{number}")
}
