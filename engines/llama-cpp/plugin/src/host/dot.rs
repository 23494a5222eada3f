//! Products of several experts with a few rows each, as one step.
//!
//! ggml would take a step for each expert, and deal each out to its threads in small pieces. Here a thread reads long
//! runs of weights, and the threads meet once. The arithmetic is still ggml's, through its public dot products.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::symbols::cpu_function;
use super::tensor::F32;
use super::{Program, Tensor, ggml};

/// The shortest run of weights that a thread takes.
const LEAST_RUN_BYTES: usize = 32 << 10;

type Quantise = unsafe extern "C" fn(*const f32, *mut c_void, i64);
type DotProduct = unsafe extern "C" fn(c_int, *mut f32, usize, *const u8, usize, *const u8, usize, c_int);

/// The first fields of `ggml_type_traits_cpu`.
#[repr(C)]
struct Traits {
    quantise: Option<Quantise>,
    dot_product: Option<DotProduct>,
    /// What the other side of the dot product is quantised to.
    input_type: c_int,
}

/// How rows of one type and width are multiplied.
#[derive(Clone, Copy)]
pub struct Dot {
    quantise: Quantise,
    dot_product: DotProduct,
    width: usize,
    rows: usize,
    row_bytes: usize,
    input_bytes: usize,
}

/// One expert's part of a product.
pub struct Part {
    /// The address of its matrix.
    pub weights: usize,
    /// Its rows of the input and the output.
    pub pairs: std::ops::Range<usize>,
}

impl Dot {
    /// For a tensor of experts. It is `None` if ggml has no such functions for its type.
    pub fn of(weights: &Tensor) -> Option<Self> {
        type GetTraits = unsafe extern "C" fn(c_int) -> *const Traits;
        static GET_TRAITS: OnceLock<Option<GetTraits>> = OnceLock::new();
        // SAFETY: that is the function's signature.
        let get_traits = (*GET_TRAITS.get_or_init(|| unsafe { cpu_function("ggml_get_type_traits_cpu") }))?;
        // SAFETY: the types are ggml's own, and so is the table that the results point into.
        unsafe {
            let own = &*get_traits(weights.element_type);
            Some(Self {
                quantise: (*get_traits(own.input_type)).quantise.filter(|_| own.input_type != F32)?,
                dot_product: own.dot_product?,
                width: weights.extent(0),
                rows: weights.extent(1),
                row_bytes: weights.strides[1],
                input_bytes: (ggml().row_size)(own.input_type, weights.shape[0]),
            })
        }
    }

    /// # Safety
    ///
    /// While the program runs, the parts' matrices are valid, and the two addresses have a row of floats for each pair.
    pub unsafe fn add_to(self, program: &mut Program<'_>, parts: Vec<Part>, input: usize, output: usize) {
        let (total, next) = (parts.len() * self.rows, AtomicUsize::new(0));
        program.add_task(move |_, threads| {
            // The runs get shorter, so that the threads end together even if one is slow.
            let end_of_run = |start: usize| {
                let rows = ((total - start) / (2 * threads)).max(LEAST_RUN_BYTES.div_ceil(self.row_bytes));
                (start + rows).min(total)
            };
            let mut quantised = Quantised::default();
            while let Ok(mut start) =
                next.fetch_update(Relaxed, Relaxed, |start| (start < total).then(|| end_of_run(start)))
            {
                let end = end_of_run(start);
                while start < end {
                    let (part, first) = (&parts[start / self.rows], start % self.rows);
                    let rows = first..self.rows.min(first + end - start);
                    start += rows.len();
                    // SAFETY: the caller's promise. No other thread has these rows of this part.
                    unsafe {
                        let floats = (input as *const f32).add(part.pairs.start * self.width);
                        quantised
                            .set(&self, std::slice::from_raw_parts(floats, part.pairs.len() * self.width));
                        self.multiply(part, rows, &quantised, output as *mut f32);
                    }
                }
            }
        });
    }

    /// # Safety
    ///
    /// As for [`Self::add_to`], and `input` has the part's rows.
    unsafe fn multiply(
        &self,
        part: &Part,
        rows: std::ops::Range<usize>,
        input: &Quantised<'_>,
        output: *mut f32,
    ) {
        for row in rows {
            let weights = (part.weights + row * self.row_bytes) as *const u8;
            prefetch_after(weights, self.row_bytes);
            for (index, pair) in part.pairs.clone().enumerate() {
                // SAFETY: the caller's promise.
                unsafe {
                    let input = input.bytes.as_ptr().cast::<u8>().add(index * self.input_bytes);
                    (self.dot_product)(
                        self.width as c_int,
                        output.add(pair * self.rows + row),
                        0,
                        weights,
                        0,
                        input,
                        0,
                        1,
                    );
                }
            }
        }
    }
}

/// A thread's latest rows of input, as the dot product takes them.
#[derive(Default)]
struct Quantised<'a> {
    floats: &'a [f32],
    /// Of a wide type, for its alignment.
    bytes: Vec<u128>,
}

impl<'a> Quantised<'a> {
    fn set(&mut self, dot: &Dot, floats: &'a [f32]) {
        // All of one token's experts have the same input. The bits are compared, because 0 equals -0.
        let is_same = |(a, b): (&[f32], &[f32])| {
            a.iter().zip(b).fold(0, |bits, (a, b)| bits | a.to_bits() ^ b.to_bits()) == 0
        };
        if std::ptr::eq(floats, self.floats)
            || floats.len() == self.floats.len()
                && floats.chunks(256).zip(self.floats.chunks(256)).all(is_same)
        {
            return;
        }
        self.floats = floats;
        self.bytes.resize((floats.len() / dot.width * dot.input_bytes).div_ceil(size_of::<u128>()), 0);
        for (index, row) in floats.chunks(dot.width).enumerate() {
            // SAFETY: there is room for each quantised row.
            unsafe {
                let place = self.bytes.as_mut_ptr().cast::<u8>().add(index * dot.input_bytes);
                (dot.quantise)(row.as_ptr(), place.cast(), dot.width as i64);
            }
        }
    }
}

/// Asks for the weights a few rows on. The processor's own prefetching does not keep up.
#[cfg(target_arch = "x86_64")]
fn prefetch_after(row: *const u8, bytes: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    const DISTANCE: usize = 4096;
    const CACHE_LINE: usize = 64;
    for offset in (0..bytes).step_by(CACHE_LINE) {
        // SAFETY: every x86-64 processor has the instruction, and it may be given any address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(row.wrapping_add(DISTANCE + offset).cast()) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch_after(_row: *const u8, _bytes: usize) {}
