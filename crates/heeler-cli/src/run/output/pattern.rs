//! Finding the lines of a stream that count as beats.

use memchr::{memchr, memchr2_iter, memrchr2};
use regex::bytes::Regex;

/// A longer line is searched in pieces of about this size.
const MAX_LINE: usize = 16 * 1024;
const ESCAPE: u8 = 0x1b;

/// Searches a stream line by line, whatever pieces it arrives in.
///
/// Colour codes are left out, since a program adds them only because we gave it a terminal.
pub struct LineSearch {
    pattern: Regex,
    line: Vec<u8>,
    /// Where the last match in `line` ended.
    matched_to: Option<usize>,
    escape: Escape,
}

#[derive(Clone, Copy, PartialEq)]
enum Escape {
    Outside,
    Opened,
    Parameters,
}

impl LineSearch {
    pub fn new(pattern: Regex) -> Self {
        Self { pattern, line: Vec::new(), matched_to: None, escape: Escape::Outside }
    }

    /// Whether `bytes` bring a new match.
    pub fn feed(&mut self, bytes: &[u8]) -> bool {
        let (whole, unfinished) =
            bytes.split_at(memrchr2(b'\n', b'\r', bytes).map_or(0, |end| end + 1));
        let is_plain = memchr(ESCAPE, whole).is_none();
        let mut start = 0;
        let found = memchr2_iter(b'\n', b'\r', whole).any(|end| {
            let piece = &whole[std::mem::replace(&mut start, end + 1)..end];
            // Nearly every line can be searched where it lies.
            if is_plain && self.line.is_empty() && self.escape == Escape::Outside {
                return !piece.is_empty() && self.pattern.is_match(piece);
            }
            self.append(piece);
            let found = !self.line.is_empty() && self.advance(self.line.len());
            self.start_line();
            found
        });
        self.append(unfinished);
        self.search_unfinished() || found
    }

    /// Lets a job that never ends its line, such as one that prints dots, beat too.
    fn search_unfinished(&mut self) -> bool {
        let length = self.line.len();
        if length == 0 {
            return false;
        }
        // The line will go on, so `$` must not match here.
        self.line.push(b'x');
        let mut found = false;
        while self.advance(length) {
            found = true;
        }
        self.line.pop();
        if length > MAX_LINE {
            // Keeping some, and searching past its first byte, stops `^` from matching mid-line.
            let dropped = length - MAX_LINE / 16;
            self.line.drain(..dropped);
            self.matched_to = Some(self.matched_to.unwrap_or(0).saturating_sub(dropped).max(1));
        }
        found
    }

    /// Moves past the next match, if there is one that ends by `limit`.
    fn advance(&mut self, limit: usize) -> bool {
        let end = self.pattern.shortest_match_at(&self.line, self.matched_to.unwrap_or(0));
        let is_new = end > self.matched_to && end <= Some(limit);
        if is_new {
            self.matched_to = end;
        }
        is_new
    }

    fn start_line(&mut self) {
        self.line.clear();
        self.matched_to = None;
        self.escape = Escape::Outside;
    }

    fn append(&mut self, bytes: &[u8]) {
        if self.escape == Escape::Outside && !bytes.contains(&ESCAPE) {
            return self.line.extend_from_slice(bytes);
        }
        for &byte in bytes {
            self.escape = match (self.escape, byte) {
                (_, ESCAPE) => Escape::Opened,
                (Escape::Opened, b'[' | b'(') | (Escape::Parameters, 0x20..=0x3f) => {
                    Escape::Parameters
                }
                (Escape::Opened | Escape::Parameters, _) => Escape::Outside,
                (Escape::Outside, _) => {
                    self.line.push(byte);
                    Escape::Outside
                }
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn beats(pattern: &str, pieces: &[&str]) -> Vec<bool> {
        let mut search = LineSearch::new(Regex::new(pattern).unwrap());
        pieces.iter().map(|piece| search.feed(piece.as_bytes())).collect()
    }

    #[test]
    fn anchors_hold_however_the_stream_is_cut() {
        assert_eq!(beats("^done", &["not ", "done\n", "do", "ne"]), [false, false, false, true]);
        assert_eq!(
            beats("^done$", &["done", " badly\n", "done", "\r\n"]),
            [false, false, false, true]
        );
        assert_eq!(beats("^done", &["a\ndone\nb\nnot ", "done\n"]), [true, false]);
    }

    #[test]
    fn a_match_counts_once_and_needs_no_newline() {
        assert_eq!(beats("ok", &["ok ok ", "retry ", "ok", "\n"]), [true, false, true, false]);
    }

    #[test]
    fn colours_do_not_hide_a_match() {
        assert_eq!(beats("^done$", &["\x1b[1;3", "2mdone\x1b(B\x1b[m\n"]), [false, true]);
    }

    #[test]
    fn seeded_streams_beat_if_and_only_if_a_line_matches_however_they_are_cut() {
        const WORDS: [&str; 8] = ["done", "not ", " 7", "é", "\n", "\r\n", "\x1b[32m", "\x1b[m"];
        let patterns = ["^done", "^done$", r"done \d$", "é 7"].map(|it| Regex::new(it).unwrap());
        for seed in 0..testkit::rounds(3_000) {
            let mut random = fastrand::Rng::with_seed(seed);
            let pattern = random.choice(&patterns).unwrap();
            let words: Vec<_> =
                (0..random.usize(..12)).map(|_| random.choice(WORDS).unwrap()).collect();
            let shown: String =
                words.iter().copied().filter(|it| !it.starts_with('\x1b')).collect();
            let expected = shown.lines().any(|line| pattern.is_match(line.as_bytes()));

            let stream = words.concat() + "\n";
            let mut search = LineSearch::new(pattern.clone());
            let pieces = stream.as_bytes().chunks(random.usize(1..30));
            let beats = pieces.filter(|piece| search.feed(piece)).count();
            assert_eq!(beats > 0, expected, "seed {seed}: {pattern} in {stream:?}");
        }
    }

    #[test]
    fn an_endless_line_takes_bounded_memory_and_has_one_start() {
        let mut search = LineSearch::new(Regex::new("^a|end").unwrap());
        assert!(!search.feed(b"b"));
        assert!((0..50).all(|_| !search.feed(&[b'a'; 4096])));
        assert!(search.line.capacity() < 4 * MAX_LINE);
        assert!(search.feed(b"end"));
    }
}
