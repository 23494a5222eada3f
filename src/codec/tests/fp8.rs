use super::*;
use crate::vectors::{each, get, load, sha256};

const REFUSED: u16 = 0xFFFF;

/// The BF16 bits of a row, after checking that F32 is the same bits widened.
fn decode(codec: &Codec, decoder: Option<Isa>, row: &[u8], width: usize) -> Result<Vec<u16>, InvalidCode> {
    let [narrow, wide] = [Dtype::Bf16, Dtype::F32].map(|dtype| decode_as(codec, decoder, row, width, dtype));
    assert_eq!(codec.check(row, Dtype::Bf16).err(), narrow.clone().err());
    assert_eq!(
        wide,
        narrow.clone().map(|bytes| bytes.chunks(2).flat_map(|bits| [0, 0, bits[0], bits[1]]).collect())
    );
    narrow.map(|bytes| bf16_values(&bytes).collect())
}

pub fn assert_all_pairs_match(decoder: Option<Isa>) {
    let table = (0..=u16::MAX).flat_map(|pair| {
        // The pair moves through every lane, among zeros.
        let column = usize::from(pair) % 61;
        let mut row = [[0; 64].as_slice(), &[127; 2]].concat();
        [row[64 + column / 32], row[column]] = pair.to_be_bytes();
        decode(&Codec::Fp8Blocks, decoder, &row, 64).map_or(REFUSED, |values| values[column]).to_le_bytes()
    });
    assert_eq!(sha256(table), load("engram-decode")["table"]["sha256_strict"], "{decoder:?}");
}

#[test]
fn all_65536_engram_pairs_match_on_every_decoder() {
    decoders().into_iter().for_each(assert_all_pairs_match);
}

#[test]
fn engram_rows_and_spots_match() {
    let vectors = load("engram-decode");
    for decoder in decoders() {
        for row in each(&vectors["rows"]) {
            let expected: Vec<u16> = bf16_values(&hex(row["bf16"].as_str().unwrap())).collect();
            assert_eq!(
                decode(&Codec::Fp8Blocks, decoder, &hex(row["row264"].as_str().unwrap()), 256),
                Ok(expected)
            );
        }
    }
    for [scale, code, bits] in each(&vectors["spots"]).map(get::<[usize; 3]>) {
        assert_eq!(usize::from(Codec::Fp8Blocks.value_table()[scale * 256 + code]), bits);
    }
}

#[test]
fn a_refusal_names_the_value() {
    let mut row = [[0x38; 256].as_slice(), &[127; 8]].concat();
    row[70] = 0xF8;
    row[258] = 247;
    let refusal = Codec::Fp8Blocks.check(&row, Dtype::F32).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "value 70 (code 0xf8, scale 247) overflows BF16, expected a finite number"
    );
    assert_eq!(Codec::Fp8Blocks.check(&row, Dtype::Raw), Ok(()));
}

#[test]
fn qwen_codes_match_under_the_published_scale() {
    let codec = Codec::fp8(half::bf16::from_bits(0x3951).to_f32());
    for decoder in decoders() {
        let value = |code: u8| decode(&codec, decoder, &[code; 160], 160).unwrap()[159];
        assert_eq!(
            [0x01, 0x07, 0x08, 0x38, 0x39, 0x3C, 0x7E, 0x80, 0xFE, 0x7F].map(value),
            [0x34D1, 0x3637, 0x3651, 0x3951, 0x396B, 0x399D, 0x3DB7, 0x8000, 0xBDB7, 0x7FC0]
        );
        assert_eq!(
            (0..=255).filter(|code| code & 0x7F != 0x7F).map(|code| u32::from(value(code))).sum::<u32>(),
            7_890_244
        );
    }
}

#[test]
fn qwen_decoders_agree_under_any_scale_and_width() {
    let row: Vec<u8> = (0..=255).filter(|code| code & 0x7F != 0x7F).collect();
    // Subnormal and overflowing scales included.
    for bits in (1..0x7F80).step_by(13) {
        let codec = Codec::fp8(half::bf16::from_bits(bits).to_f32());
        let width = 254 - usize::from(bits) % 33;
        let expected = decode(&codec, None, &row[..width], width);
        for decoder in decoders() {
            assert_eq!(
                decode(&codec, decoder, &row[..width], width),
                expected,
                "scale {bits:#x}, {decoder:?}"
            );
        }
    }
}
