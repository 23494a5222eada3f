use half::{bf16, f16};

use super::decoders;
use crate::codec::{Dtype, QuantisedMatrix, fp4, fp8};

const ROWS: usize = 7;

fn e4m3(code: u8) -> f32 {
    if fp8::is_nan(code) { f32::NAN } else { fp8::e4m3(code) as f32 }
}

fn code_value(encoding: &str, row: &[u8], column: usize) -> f32 {
    let nibble = row[column / 2] >> (column % 2 * 4) & 15;
    match encoding {
        "e4m3" => e4m3(row[column]),
        "e2m1" => fp4::e2m1(nibble) as f32,
        "i8" => (row[column] as i8).into(),
        "offset8" => (i16::from(row[column]) - 128).into(),
        _ => (i16::from(nibble) - 8).into(),
    }
}

fn scale_value(encoding: &str, bytes: &[u8]) -> f32 {
    match encoding {
        "f32" => f32::from_le_bytes(bytes.try_into().unwrap()),
        "bf16" => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
        "f16" => f16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
        "e4m3" => e4m3(bytes[0]),
        _ if bytes[0] == 255 => f32::NAN,
        _ => 2f64.powi(i32::from(bytes[0]) - 127) as f32,
    }
}

fn stored(value: f32, dtype: Dtype) -> Vec<u8> {
    let value = if value.is_nan() { f32::NAN } else { value };
    if dtype == Dtype::F32 { value.to_le_bytes().into() } else { bf16::from_f32(value).to_le_bytes().into() }
}

/// The bytes are random, so the scales are also negative, subnormal, huge and NaN. Those make SIMD give up a row, so
/// there are ordinary matrices too.
#[test]
fn every_decoder_gives_each_code_times_its_scale() {
    let mut rng = fastrand::Rng::with_seed(15);
    let mut bytes = |count| std::iter::repeat_with(|| rng.u8(..)).take(count).collect::<Vec<u8>>();
    let scale_types = [("f32", 4), ("bf16", 2), ("f16", 2), ("e4m3", 1), ("e8m0", 1)];
    let layouts = [(192usize, [1, 16]), (192, [1, 32]), (160, [3, 64]), (64, [9, 128]), (22, [2, 6])];
    for (code_type, per_byte) in [("e4m3", 1), ("e2m1", 2), ("i8", 1), ("offset8", 1), ("offset4", 2)] {
        for (scale_type, scale_bytes) in scale_types {
            for ((columns, block), is_ordinary) in
                layouts.into_iter().flat_map(|each| [(each, false), (each, true)])
            {
                let stride = columns / per_byte + 3;
                let mut codes = bytes(ROWS * stride);
                let grid_columns = columns.div_ceil(block[1]);
                let mut scales = bytes(ROWS.div_ceil(block[0]) * grid_columns * scale_bytes);
                if is_ordinary {
                    codes.iter_mut().for_each(|code| *code -= u8::from(fp8::is_nan(*code)));
                    scales.iter_mut().for_each(|byte| *byte = 0x38 | *byte & 7);
                }
                let matrix = QuantisedMatrix::new([ROWS, columns], code_type, &codes)
                    .scales(block, scale_type, &scales)
                    .multiplier(0.013)
                    .divisor(1.7);
                let value = |row: usize, column: usize| {
                    let at = (row / block[0] * grid_columns + column / block[1]) * scale_bytes;
                    let scale = scale_value(scale_type, &scales[at..][..scale_bytes]) * 0.013 / 1.7;
                    code_value(code_type, &codes[row * stride..], column) * scale
                };
                for dtype in [Dtype::Bf16, Dtype::F32] {
                    let places = columns..ROWS * columns;
                    let expected: Vec<u8> =
                        places.flat_map(|at| stored(value(at / columns, at % columns), dtype)).collect();
                    for isa in decoders().into_iter().flatten() {
                        let mut out = vec![0xAA; expected.len()];
                        matrix.decode_with(isa, 1..ROWS, dtype, &mut out).unwrap();
                        assert!(out == expected, "{code_type} {scale_type} {block:?} {dtype:?} {isa:?}");
                    }
                }
            }
        }
    }
}

#[test]
fn every_fp8_code_is_right_under_ordinary_scales() {
    let codes: Vec<u8> = (0..=255).map(|code| if fp8::is_nan(code) { 0 } else { code }).collect();
    let mut rng = fastrand::Rng::with_seed(16);
    for scale in std::iter::repeat_with(|| (rng.f32() * 220.0 - 110.0).exp2()).take(300) {
        let bytes = scale.to_le_bytes();
        let matrix = QuantisedMatrix::new([1, 256], "e4m3", &codes).scales([1, 256], "f32", &bytes);
        let expected: Vec<u8> =
            codes.iter().flat_map(|&code| stored(e4m3(code) * scale, Dtype::Bf16)).collect();
        for isa in decoders().into_iter().flatten() {
            let mut out = [0; 512];
            matrix.decode_with(isa, 0..1, Dtype::Bf16, &mut out).unwrap();
            assert!(out == *expected, "{scale} {isa:?}");
        }
    }
}

#[test]
fn sizes_that_disagree_are_refused() {
    let matrix = QuantisedMatrix::new([2, 4], "e4m3", &[0; 8]);
    let refusal = |matrix: QuantisedMatrix<'_>, rows, dtype| {
        matrix.decode(rows, dtype, &mut [0; 16]).unwrap_err().to_string()
    };
    for (matrix, message) in [
        (QuantisedMatrix::new([2, 4], "e5m2", &[0; 8]), "unknown encoding `e5m2`"),
        (QuantisedMatrix::new([2, 4], "e4m3", &[0; 6]), "6 bytes, expected 2 rows of 4"),
        (QuantisedMatrix::new([2, usize::MAX], "e4m3", &[0; 8]), "8 bytes, expected 2 rows"),
        (QuantisedMatrix::new([2, 3], "e2m1", &[0; 8]), "even numbers"),
        (QuantisedMatrix::new([0, 4], "e4m3", &[]), "positive sizes"),
        (matrix.scales([1, 3], "bf16", &[0; 6]), "6 bytes, expected [2, 2] of bf16"),
    ] {
        let found = refusal(matrix, 0..2, Dtype::Bf16);
        assert!(found.contains(message), "{found}");
    }
    assert!(refusal(matrix, 1..3, Dtype::Bf16).contains("some of 0..2"));
    assert!(refusal(matrix, 0..2, Dtype::F32).contains("16 bytes, expected 32"));
    assert!(refusal(matrix, 0..2, Dtype::Raw).contains("raw"));
}
