//! Reading the command line, so that a complaint about it shows no secret.

use std::env;
use std::ffi::OsString;

use clap::Parser;

/// The parser quotes an argument that it cannot place, and a URL may hold a password or a key.
pub fn parse<T: Parser>() -> Result<T, clap::Error> {
    T::try_parse().map_err(|error| {
        // The same mistake, made with harmless words, gives the same complaint.
        T::try_parse_from(env::args_os().map(mask_url)).err().unwrap_or(error)
    })
}

fn mask_url(word: OsString) -> OsString {
    match word.to_string_lossy().split_once("://") {
        Some((start, _)) => format!("{start}://***").into(),
        None => word,
    }
}
