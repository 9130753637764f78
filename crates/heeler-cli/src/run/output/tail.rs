//! The end of a stream, in bounded memory.

use std::collections::VecDeque;

pub struct Tail {
    bytes: VecDeque<u8>,
    capacity: usize,
    is_cut: bool,
}

impl Tail {
    pub fn new(capacity: usize) -> Self {
        Self { bytes: VecDeque::new(), capacity, is_cut: false }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.is_cut |= self.bytes.len() + bytes.len() > self.capacity;
        let bytes = &bytes[bytes.len().saturating_sub(self.capacity)..];
        self.bytes.drain(..(self.bytes.len() + bytes.len()).saturating_sub(self.capacity));
        self.bytes.extend(bytes);
    }

    /// Its last lines, less a first one whose start is lost.
    pub fn last_lines(&mut self, count: usize) -> String {
        let text = String::from_utf8_lossy(self.bytes.make_contiguous());
        let lines: Vec<_> = text.lines().collect();
        let broken = usize::from(self.is_cut && lines.len() > 1);
        lines[lines.len().saturating_sub(count).max(broken)..].join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_last_whole_lines() {
        let mut tail = Tail::new(12);
        tail.push(b"one\ntwo\n");
        assert_eq!(tail.last_lines(1), "two");
        assert_eq!(tail.last_lines(5), "one\ntwo");
        tail.push(b"three\n");
        assert_eq!(tail.last_lines(5), "two\nthree");
        tail.push(b"a line that is too long");
        assert_eq!(tail.last_lines(5), " is too long");
    }
}
