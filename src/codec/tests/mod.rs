mod fp8;
mod kernel;
mod matrix;
mod quantised;

use super::*;

/// Every decoder that this processor has, and `None` for the oracle.
fn decoders() -> Vec<Option<Isa>> {
    let kinds = [DecoderKind::Scalar, DecoderKind::Avx2, DecoderKind::Avx512, DecoderKind::Neon];
    kinds.into_iter().filter_map(|kind| Isa::select(kind).ok()).map(Some).chain([None]).collect()
}

fn decode_as(
    codec: &Codec,
    decoder: Option<Isa>,
    row: &[u8],
    width: usize,
    dtype: Dtype,
) -> Result<Vec<u8>, InvalidCode> {
    let mut out = vec![0xAA; width * dtype.value_bytes()];
    match decoder {
        Some(isa) => codec.decode(isa, row, dtype, &mut out),
        None => crate::tooling::oracle::decode(codec, row, dtype, &mut out),
    }
    .map(|()| out)
}

fn hex(text: &str) -> Vec<u8> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
}

/// Without this, the other tests could pass on ARM by leaving NEON out.
#[cfg(target_arch = "aarch64")]
#[test]
fn neon_is_the_default_on_arm() {
    assert_eq!(Isa::select(DecoderKind::Auto).unwrap().kind(), DecoderKind::Neon);
}

#[cfg(target_arch = "x86_64")]
fn flush_subnormals() {
    const FLUSH_AND_TREAT_AS_ZERO: u32 = 0x1F80 | 0x8040;
    // SAFETY: changes only this thread's floating-point mode, as inference engines do.
    unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &FLUSH_AND_TREAT_AS_ZERO) };
}

#[cfg(target_arch = "aarch64")]
fn flush_subnormals() {
    const FLUSH_TO_ZERO: u64 = 1 << 24;
    // SAFETY: changes only this thread's floating-point mode, as inference engines do.
    unsafe { std::arch::asm!("msr fpcr, {}", in(reg) FLUSH_TO_ZERO) };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn flushing_subnormals_in_the_application_changes_nothing() {
    let flushing = std::thread::spawn(|| {
        flush_subnormals();
        decoders().into_iter().for_each(fp8::assert_all_pairs_match);
        decoders().into_iter().for_each(quantised::assert_vectors_match);
    });
    flushing.join().unwrap();
}
