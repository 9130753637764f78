//! Printing text that the inspected program chose.

use std::fmt::{self, Write};

/// The most characters printed of one name or line.
const LINE_LIMIT: usize = 400;

/// Displays as one bounded line that cannot move a terminal's cursor or forge a log entry.
pub(crate) struct OneLine<'a>(pub(crate) &'a str);

impl fmt::Display for OneLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut characters = self.0.chars();
        for character in characters.by_ref().take(LINE_LIMIT) {
            let rearranges = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if character.is_control() || rearranges {
                write!(f, "{}", character.escape_default())?;
            } else {
                f.write_char(character)?;
            }
        }
        if characters.next().is_some() { f.write_str("...") } else { Ok(()) }
    }
}
