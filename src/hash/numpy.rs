//! The integers that NumPy's `default_rng(seed)` draws.

use rand_pcg::Pcg64;
use rand_pcg::rand_core::Rng;

/// Successive results of `integers(0, bound)`. `bound` must be above 2^32, because NumPy uses another
/// algorithm for smaller bounds.
pub(super) fn integers(seed: u64, bound: u64) -> impl Iterator<Item = u64> {
    let [a, b, c, d] = seed_words(seed).map(u128::from);
    let mut generator = Pcg64::new(a << 64 | b, c << 64 | d);
    // Lemire's method: the high half of a product, unless its low half would bias the draw.
    let products = std::iter::repeat_with(move || u128::from(generator.next_u64()) * u128::from(bound));
    products
        .filter(move |&product| product as u64 >= bound.wrapping_neg() % bound)
        .map(|product| (product >> 64) as u64)
}

/// `SeedSequence(seed).generate_state(4, uint64)`.
fn seed_words(seed: u64) -> [u64; 4] {
    let mut absorb = scrambler(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed as u32, (seed >> 32) as u32, 0, 0].map(&mut absorb);
    for from in 0..4 {
        for to in (0..4).filter(|&to| to != from) {
            let mixed = absorb(pool[from]).wrapping_mul(0x4973_f715);
            pool[to] = fold(pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(mixed));
        }
    }
    let mut emit = scrambler(0x8b51_f9dd, 0x58f3_8ded);
    [0, 2, 0, 2].map(|low| u64::from(emit(pool[low])) | u64::from(emit(pool[low + 1])) << 32)
}

/// SeedSequence's hash function, whose key is multiplied by `step` at every call.
fn scrambler(mut key: u32, step: u32) -> impl FnMut(u32) -> u32 {
    move |value| {
        let keyed = value ^ key;
        key = key.wrapping_mul(step);
        fold(keyed.wrapping_mul(key))
    }
}

fn fold(value: u32) -> u32 {
    value ^ value >> 16
}
