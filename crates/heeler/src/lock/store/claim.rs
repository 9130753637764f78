//! The numbers that tell one try at a lock from every other.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::key::Key;

const STRIPES: usize = 4096;

/// One try at a lock. With the client's id it makes an owner that the key has never had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Claim(pub(super) u64);

/// Gives tries at different keys the same number for as long as it can, since the store takes
/// locks with one owner much faster.
///
/// A number goes only to the caller who raises its key's stripe to it, so no key gets one twice.
pub struct Claims {
    current: AtomicU64,
    /// The highest number given to any key that hashes here.
    stripes: Box<[AtomicU64]>,
    hasher: RandomState,
}

impl Default for Claims {
    fn default() -> Self {
        let stripes = (0..STRIPES).map(|_| AtomicU64::new(0)).collect();
        Self { current: AtomicU64::new(1), stripes, hasher: RandomState::new() }
    }
}

impl Claims {
    pub fn next(&self, key: &Key) -> Claim {
        let stripe = &self.stripes[self.hasher.hash_one(key.text()) as usize % STRIPES];
        loop {
            let number = self.current.load(Relaxed);
            if stripe.fetch_max(number, Relaxed) < number {
                return Claim(number);
            }
            self.current.fetch_max(number + 1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn keys_share_numbers_but_none_gets_one_twice() {
        let claims = Claims::default();
        let keys: Vec<_> = (0..50).map(|index| Key::new("", &index.to_string())).collect();
        let take = || keys.iter().cycle().take(10_000).map(|it| (it, claims.next(it))).collect();
        let given: Vec<Vec<_>> = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(take)).map(|thread| thread.join().unwrap()).into()
        });
        assert_eq!(given.concat().into_iter().collect::<HashSet<_>>().len(), 40_000);
        assert!(take().iter().map(|it| it.1).collect::<HashSet<_>>().len() < 2_000);
    }
}
