//! Keys and channels, named as Redisson names them.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, LazyLock};

use redis::cluster_routing::Slot;

/// A lock's key: the client's prefix, then the name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    text: Arc<str>,
    prefix_len: u32,
    has_brace: bool,
}

impl Key {
    pub fn new(prefix: &str, name: &str) -> Self {
        let text: Arc<str> =
            if prefix.is_empty() { name.into() } else { [prefix, name].concat().into() };
        Self { has_brace: text.contains('{'), text, prefix_len: prefix.len() as u32 }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn name(&self) -> &str {
        &self.text[self.prefix_len as usize..]
    }

    /// Whether its companions take the key as it is, rather than wrapped in braces.
    pub fn has_brace(&self) -> bool {
        self.has_brace
    }

    /// Where releases are announced.
    pub fn channel(&self) -> Companion<'_> {
        Companion("redisson_lock__channel:", self)
    }

    /// The key of the fencing counter.
    pub fn counter(&self) -> Companion<'_> {
        Companion("redisson_lock_token:", self)
    }

    pub fn slot(&self) -> u16 {
        // A `Slot` can be made from its number, but does not give it back.
        static NUMBERS: LazyLock<HashMap<Slot, u16>> = LazyLock::new(|| {
            (0..).map_while(|number| Some((Slot::new(number)?, number))).collect()
        });
        NUMBERS[&Slot::for_key(&*self.text)]
    }

    /// Whether Redis Cluster puts the channel and the counter in the key's own slot.
    pub fn shares_slot_with_companions(&self) -> bool {
        match self.text.split_once('{') {
            Some((_, rest)) => rest.find('}').is_some_and(|tag_len| tag_len > 0),
            None => !self.text.contains('}'),
        }
    }
}

/// A name derived from a key.
pub struct Companion<'a>(&'static str, &'a Key);

impl<'a> Companion<'a> {
    pub fn parts(&self) -> [&'a str; 4] {
        let Self(family, key) = self;
        let (open, close) = if key.has_brace { ("", "") } else { ("{", "}") };
        [family, open, &key.text, close]
    }
}

impl fmt::Display for Companion<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.parts().iter().try_for_each(|part| f.write_str(part))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn companions_wrap_a_key_that_has_no_brace() {
        let (plain, tagged) = (Key::new("app:", "orders"), Key::new("", "{shop}orders"));
        assert_eq!(plain.channel().to_string(), "redisson_lock__channel:{app:orders}");
        assert_eq!(tagged.counter().to_string(), "redisson_lock_token:{shop}orders");
    }

    #[test]
    fn names_are_placeable_exactly_when_their_companions_share_the_slot() {
        for name in ["a", "{a}b", "x{a}{b}", "}{a}", "a{b", "a{}b", "a}b", "{}{a}", "订单"] {
            let key = Key::new("", name);
            let counter = Key::new("", &key.counter().to_string());
            assert_eq!(key.shares_slot_with_companions(), key.slot() == counter.slot(), "{name}");
        }
    }
}
