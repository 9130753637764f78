//! Escapes outside text and cuts it to a size, never inside a character or an escape.

/// What a service needs in place of a character that it would act on.
pub(super) type Escape = fn(char) -> Option<&'static str>;

const CUT: &str = "…";

/// For services that act on no character.
pub(super) fn plain(_: char) -> Option<&'static str> {
    None
}

/// The bytes that escaped text takes in a JSON string.
pub(super) fn weight(escaped: &str) -> usize {
    escaped.len() + escaped.matches(['"', '\\', '\n', '\t']).count()
}

/// As much of the start of `text` as weighs at most `limit`.
pub(super) fn head(text: &str, limit: usize, escape: Escape) -> String {
    fit(text.chars(), limit, escape).concat()
}

/// As much of the end of `text` as weighs at most `limit`.
pub(super) fn tail(text: &str, limit: usize, escape: Escape) -> String {
    fit(text.chars().rev(), limit, escape).into_iter().rev().collect()
}

fn fit(chars: impl Iterator<Item = char>, limit: usize, escape: Escape) -> Vec<String> {
    let (mut pieces, mut used) = (Vec::new(), 0);
    for c in chars {
        let piece = match escape(c) {
            Some(escaped) => escaped.to_owned(),
            None if c.is_control() && !matches!(c, '\n' | '\t') => c.escape_default().to_string(),
            None => c.to_string(),
        };
        used += weight(&piece);
        pieces.push(piece);
        if used > limit {
            while used + CUT.len() > limit {
                let Some(piece) = pieces.pop() else { return pieces };
                used -= weight(&piece);
            }
            pieces.push(CUT.to_owned());
            break;
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_fall_between_characters_and_escapes() {
        assert_eq!(head("看门狗", 9, plain), "看门狗");
        assert_eq!(head("看门狗", 8, plain), "看…");
        assert_eq!(tail("看门狗", 8, plain), "…狗");
        assert_eq!(head("看门狗", 2, plain), "");
        assert_eq!(head("a&&&", 12, |c| (c == '&').then_some("&amp;")), "a&amp;…");
    }
}
