//! Measures how fast this machine multiplies quantised weights: from memory, and from the processor's cache.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use bytesize::MIB;
use serde::Serialize;
use understage::usable_host_bytes;

/// More than any processor's caches hold.
const STREAMED_BYTES: u64 = 512 * MIB;
/// A row of 4-bit weights, two in each byte.
const ROW_BYTES: usize = 4096;
const TURN: Duration = Duration::from_millis(60);
/// The best turn counts, because other programs disturb some.
const TURNS: usize = 5;

/// The rates of all cores together.
#[derive(Serialize)]
pub struct Processor {
    pub bytes_per_second: f64,
    pub products_per_second: f64,
}

impl Processor {
    pub fn measure() -> Self {
        let threads = thread::available_parallelism().map_or(1, usize::from);
        let bytes = usable_host_bytes().map_or(STREAMED_BYTES, |usable| STREAMED_BYTES.min(usable / 2));
        let each = (bytes as usize / threads).max(ROW_BYTES).next_multiple_of(ROW_BYTES);
        let weights = vec![0x5a; each * threads];
        let rate = |bytes: usize| {
            let turn = || {
                thread::scope(|scope| {
                    let parts = weights
                        .chunks(each)
                        .map(|part| scope.spawn(move || bytes_per_second(&part[..bytes])));
                    parts.collect::<Vec<_>>().into_iter().filter_map(|part| part.join().ok()).sum::<f64>()
                })
            };
            (0..TURNS).map(|_| turn()).fold(0.0, f64::max)
        };
        Self { bytes_per_second: rate(each), products_per_second: 2.0 * rate(each.min(4 * ROW_BYTES)) }
    }
}

/// Multiplies the rows of `weights` by a vector, round and round for one turn.
fn bytes_per_second(weights: &[u8]) -> f64 {
    const ROWS_BETWEEN_LOOKS: usize = 256;
    let vector = [[3; ROW_BYTES]; 2];
    let mut rows = weights.as_chunks().0.iter().cycle();
    let started = Instant::now();
    let mut bytes = 0;
    while started.elapsed() < TURN {
        for row in rows.by_ref().take(ROWS_BETWEEN_LOOKS) {
            black_box(product(black_box(row), black_box(&vector)));
        }
        bytes += ROWS_BETWEEN_LOOKS * ROW_BYTES;
    }
    bytes as f64 / started.elapsed().as_secs_f64()
}

/// The vector's first half goes with each byte's low bits, and its second with the high ones.
type Vector = [[i8; ROW_BYTES]; 2];

fn product(row: &[u8; ROW_BYTES], vector: &Vector) -> i32 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { avx2_product(row, vector) };
    }
    plain_product(row, vector)
}

fn plain_product(row: &[u8; ROW_BYTES], [low, high]: &Vector) -> i32 {
    let pair = |((&byte, &low), &high): ((&u8, &i8), &i8)| {
        i32::from(i16::from(byte & 15) * i16::from(low) + i16::from(byte >> 4) * i16::from(high))
    };
    row.iter().zip(low).zip(high).map(pair).sum()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn avx2_product(row: &[u8; ROW_BYTES], [low, high]: &Vector) -> i32 {
    use std::arch::x86_64::*;
    let (mask, ones) = (_mm256_set1_epi8(15), _mm256_set1_epi16(1));
    let mut sums = _mm256_setzero_si256();
    for at in (0..ROW_BYTES).step_by(size_of::<__m256i>()) {
        // SAFETY: each array has 32 bytes from `at` on.
        let (bytes, low, high) = unsafe {
            (
                _mm256_loadu_si256(row.as_ptr().add(at).cast()),
                _mm256_loadu_si256(low.as_ptr().add(at).cast()),
                _mm256_loadu_si256(high.as_ptr().add(at).cast()),
            )
        };
        let low = _mm256_maddubs_epi16(_mm256_and_si256(bytes, mask), low);
        let high = _mm256_maddubs_epi16(_mm256_and_si256(_mm256_srli_epi16::<4>(bytes), mask), high);
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_add_epi16(low, high), ones));
    }
    // SAFETY: both are 32 bytes, of which any are valid.
    unsafe { std::mem::transmute::<__m256i, [i32; 8]>(sums) }.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timed_product_does_all_of_its_work() {
        let mut random = fastrand::Rng::with_seed(1);
        let row = std::array::from_fn(|_| random.u8(..));
        let vector = std::array::from_fn(|_| std::array::from_fn(|_| random.i8(..)));
        assert_eq!(product(&row, &vector), plain_product(&row, &vector));
    }
}
