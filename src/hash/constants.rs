//! Hash constants that follow from a model's configuration.

use super::numpy;

const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

/// The `index`-th output of SplitMix64 from `seed`.
pub(crate) fn split_mix(seed: u64, index: u64) -> u64 {
    let mut z = seed.wrapping_add(GOLDEN_GAMMA.wrapping_mul(index));
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// The primes from `base` upwards, `base` included.
pub(crate) fn primes_from(base: u64) -> impl Iterator<Item = u64> {
    (base..u64::MAX).filter(|&candidate| primal_check::miller_rabin(candidate))
}

/// Where each head starts when the heads lie end to end.
pub(crate) fn running_offsets(sizes: &[u64]) -> Vec<u64> {
    sizes.iter().scan(0, |next, size| Some(std::mem::replace(next, *next + size))).collect()
}

/// Qwen's multipliers for the `table`-th PLE layer. They are small enough that a product with a
/// token id fits in an `i64`.
pub(crate) fn qwen_multipliers(seed: u64, table: usize, ngram: usize, vocab_size: u32) -> Vec<u64> {
    let bound = (i64::MAX as u64 / u64::from(vocab_size) / 2).max(1);
    let seed = seed.wrapping_add(10007 * table as u64);
    (0..ngram as u64).map(|i| 2 * (split_mix(seed, i + 2) % bound) + 1).collect()
}

/// Engram's multipliers for a layer. `compressed_ids` is from 1 to 2^30. A product with a compressed id
/// fits in an `i64`.
pub(crate) fn engram_multipliers(layer: u32, ngram: usize, compressed_ids: u32) -> Vec<u64> {
    let bound = i64::MAX as u64 / u64::from(compressed_ids) / 2;
    numpy::integers(10007 * u64::from(layer), bound).take(ngram).map(|draw| 2 * draw + 1).collect()
}
