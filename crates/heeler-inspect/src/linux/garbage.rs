//! Seeded damage to valid input, for testing parsers.

/// Feeds damaged copies of `valid` to `accepts`. It must not panic, and must accept some
/// and refuse some, which shows that the damage reaches past its first check.
#[track_caller]
pub(super) fn assert_survives(valid: &[u8], quick: u64, mut accepts: impl FnMut(&[u8]) -> bool) {
    let rounds = testkit::rounds(quick);
    let mut random = fastrand::Rng::with_seed(0x5eed);
    let accepted = (0..rounds).filter(|_| accepts(&damage(valid, &mut random))).count();
    assert!((1..rounds as usize).contains(&accepted), "accepted {accepted} of {rounds}");
}

#[track_caller]
pub(super) fn assert_survives_text(valid: &str, accepts: impl Fn(&str) -> bool) {
    assert_survives(valid.as_bytes(), 5_000, |bytes| accepts(&String::from_utf8_lossy(bytes)));
}

fn damage(valid: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    for _ in 0..random.usize(1..4 + valid.len() / 200) {
        let at = random.usize(..bytes.len());
        let end = bytes.len().min(at + random.usize(1..20));
        match random.u8(..40) {
            0 => bytes.truncate(at + 1),
            1 => drop(bytes.splice(at..at, *b"99999999999999999999")),
            2..6 => bytes[at..end].fill(random.choice([0, 0xff, b'f', b' ']).unwrap()),
            6..20 => bytes[at] = valid[random.usize(..valid.len())],
            _ => bytes[at] = random.u8(..),
        }
    }
    bytes
}
