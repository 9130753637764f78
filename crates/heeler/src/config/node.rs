//! A YAML or JSON document as a tree that knows its lines, so that every refusal can name one.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy, Spanned};

use crate::text::{Escaped, truncate};
use crate::{Error, Result};

/// Counted after aliases are expanded, which is what stops an alias bomb.
const MAX_NODES: usize = 100_000;
const MAX_TEXT_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 32;

enum Value {
    Null,
    Scalar(String),
    List(Vec<Spanned<Value>>),
    Map(Vec<(Spanned<String>, Value)>),
}

pub(super) struct Document(Value);

impl Document {
    pub fn parse(text: &str) -> Result<Self> {
        let options = serde_saphyr::options! {
            budget: serde_saphyr::budget! {
                max_nodes: MAX_NODES,
                max_total_scalar_bytes: MAX_TEXT_BYTES,
                max_depth: MAX_DEPTH,
            },
            // Found later, together with the same field in two spellings.
            duplicate_keys: DuplicateKeyPolicy::PassThrough,
            non_finite_float_policy: NonFiniteFloatPolicy::AsString,
            strict_booleans: true,
            // A snippet could show a secret.
            with_snippet: false,
        };
        serde_saphyr::from_str_with_options(text, options).map(Self).map_err(|error| {
            let line = error.location().map_or(1, |location| location.line());
            if error.budget_breach().is_some() {
                return Error::new(format_args!(
                    "line {line}: the document is too big or too deep once its aliases are \
                     expanded; the limits are {MAX_NODES} values and {MAX_DEPTH} levels"
                ));
            }
            let fault = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            Error::new(format_args!("line {line}: this is not valid YAML or JSON: {fault}"))
        })
    }

    pub fn root(&self) -> Node<'_> {
        Node { value: &self.0, path: String::new(), line: 1 }
    }
}

/// A value, and where it was found.
pub(super) struct Node<'a> {
    value: &'a Value,
    path: String,
    line: u64,
}

impl<'a> Node<'a> {
    /// An error that names this value's line and field.
    pub fn refuse(&self, fault: impl fmt::Display) -> Error {
        match self.path.as_str() {
            "" => Error::new(format_args!("line {}: {fault}", self.line)),
            path => Error::new(format_args!("line {}: {}: {fault}", self.line, Escaped(path))),
        }
    }

    /// Puts this value's line and field on a failure.
    pub fn blame<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| self.refuse(error))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    pub fn text(&self) -> Result<&'a str> {
        match self.value {
            Value::Scalar(text) => Ok(text.trim()),
            Value::Null => Err(self.refuse("it has no value")),
            _ => Err(self.refuse("it takes a single value, not a list or a mapping")),
        }
    }

    /// The items of a list. As in Envoy, a lone mapping is a list of one.
    pub fn items(&self) -> Result<Vec<Self>> {
        let item =
            |index, value, line| Self { value, path: format!("{}[{index}]", self.path), line };
        match self.value {
            Value::List(items) => {
                let items = items.iter().enumerate();
                Ok(items.map(|(index, at)| item(index, &at.value, at.referenced.line())).collect())
            }
            Value::Map(_) => Ok(vec![item(0, self.value, self.line)]),
            _ => Err(self.refuse("it takes a list; start each item with \"- \"")),
        }
    }

    /// The entries of a mapping, with their keys as written.
    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>> {
        let entries = match self.value {
            Value::Map(entries) => entries.as_slice(),
            Value::Null => &[],
            _ => return Err(self.refuse("it takes fields, each written as \"name: value\"")),
        };
        let dot = if self.path.is_empty() { "" } else { "." };
        let entries = entries.iter().map(|(key, value)| {
            // What follows a colon in a key is a value that lacks its space, and may be a secret.
            let shown = key.value.split([':', '=']).next().unwrap_or_default();
            let path = format!("{}{dot}{}", self.path, truncate(shown, 80));
            (key.value.as_str(), Self { value, path, line: key.referenced.line() })
        });
        Ok(entries.collect())
    }

    /// The values of the fields called `names`, in snake or camel case. Null counts as absent,
    /// and any other field is refused.
    pub fn fields<const N: usize>(&self, names: [&str; N]) -> Result<[Option<Self>; N]> {
        let mut found = [const { None::<Self> }; N];
        for (key, node) in self.entries()? {
            let Some(index) = names.iter().position(|name| key == *name || key == camel(name))
            else {
                return Err(node.refuse(unknown_field(key, &names)));
            };
            if let Some(earlier) = &found[index] {
                let line = earlier.line;
                return Err(node.refuse(format_args!("it is also set on line {line}; keep one")));
            }
            found[index] = Some(node);
        }
        Ok(found.map(|node| node.filter(|node| !node.is_null())))
    }
}

fn camel(snake: &str) -> String {
    let mut words = snake.split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |camel, word| camel + &word[..1].to_uppercase() + &word[1..])
}

fn unknown_field(key: &str, names: &[&str]) -> String {
    let letters = |name: &str| name.replace(['_', '-', ' '], "").to_lowercase();
    match names.iter().find(|name| letters(name) == letters(key)) {
        Some(name) => format!("there is no such field; write {name}"),
        None => format!("there is no such field; remove it, or write one of {}", names.join(", ")),
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

/// A quoted number or truth value reads the same as a bare one, so every scalar is kept as text.
macro_rules! scalars {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E>(self, value: $type) -> Result<Value, E> {
            Ok(Value::Scalar(value.to_string()))
        }
    )*};
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value, a list or a mapping")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);
    // Serde's own refusal would quote the number, which may be a routing key.
    scalars!(visit_i128: i128, visit_u128: u128);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Value::Map)
    }
}
