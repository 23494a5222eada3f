//! Measures how fast this machine computes and uploads. Each takes some milliseconds, the first time only.

use understage::unstable::speeds::{best_of_few, remembered};

use crate::host::gpu::{Gpu, Stream, upload};
use crate::host::{Address, Cpu, Program, Quantisation, Tensor, operations};

/// The product that is timed: about an expert's matrix, in the commonest quantisation, for a prompt's share of tokens.
const WIDTH: usize = 2048;
const HEIGHT: usize = 1024;
const TOKENS: usize = 64;
const UPLOAD_BYTES: usize = 16 << 20;

/// Builds of llama.cpp differ in speed, so the key has the program.
fn key(what: impl std::fmt::Display) -> String {
    format!("{what} in {}", std::env::current_exe().unwrap_or_default().display())
}

/// A product of zeros, in memory of [`product_bytes`]. It returns the bytes of weights that it goes through.
fn product(memory: Address) -> (Program<'static>, usize) {
    let [input, output] = [(WIDTH, 0), (HEIGHT, WIDTH)].map(|(width, before)| {
        Tensor::floats(width, TOKENS, memory + before * TOKENS * size_of::<f32>()).as_matrix()
    });
    let weights = Tensor::quantised(
        Quantisation::Q4_K,
        [WIDTH, HEIGHT],
        memory + (WIDTH + HEIGHT) * TOKENS * size_of::<f32>(),
    );
    let mut program = Program::default();
    program.add(&operations().product, output, [weights, input]);
    (program, weights.strides[2] * TOKENS)
}

const fn product_bytes() -> usize {
    (WIDTH + HEIGHT) * TOKENS * size_of::<f32>() + WIDTH * HEIGHT
}

/// In bytes of weights a second, which count again for each token.
pub fn cpu_computing() -> Option<u64> {
    let threads = std::thread::available_parallelism().ok()?.get();
    remembered(&key(format_args!("computing with {threads} threads")), || {
        let mut cpu = Cpu::with_threads(threads).ok()?;
        let mut memory = vec![0u128; product_bytes() / size_of::<u128>()];
        let (program, bytes) = product(Address::of(memory.as_mut_ptr()));
        // SAFETY: the memory has room for the product.
        best_of_few(bytes, || unsafe { cpu.run(&program) }.ok())
    })
}

pub fn gpu_computing(gpu: Gpu) -> Option<u64> {
    /// So many products are timed together, because one takes a GPU less time than starting it does.
    const REPEATS: usize = 8;
    remembered(&key(format_args!("computing on {gpu}")), || {
        let memory = gpu.allocate(product_bytes()).ok()?;
        memory.clear();
        let (mut stream, (program, bytes)) = (Stream::new(gpu).ok()?, product(memory.start));
        let program = program.repeated(REPEATS);
        // SAFETY: the memory has room for the product, and outlives the stream.
        best_of_few(REPEATS * bytes, || unsafe { stream.start(&program) }.ok().map(|()| stream.wait()))
    })
}

pub fn uploading(gpu: Gpu) -> Option<u64> {
    remembered(&key(format_args!("uploading to {gpu}")), || {
        let (memory, bytes) = (gpu.allocate(UPLOAD_BYTES).ok()?, vec![1u8; UPLOAD_BYTES]);
        best_of_few(UPLOAD_BYTES, || {
            // SAFETY: the memory has that room, and nothing else uses it.
            unsafe { upload(&bytes, memory.start) };
            Some(())
        })
    })
}
