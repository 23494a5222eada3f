use serde_json::Value;

use super::*;
use crate::vectors::{each, get, load, sha256};

/// A stored row of `width` values.
pub struct Sample {
    pub codec: Codec,
    pub row: Vec<u8>,
    pub width: usize,
}

impl Sample {
    fn from_vector(vector: &Value) -> Self {
        let codec = match vector["type"].as_str().unwrap() {
            "NVFP4" => Codec::nvfp4(f32::from_bits(get(&vector["scale_2_bits"]))),
            "e2m1_e8m0_32" => Codec::Fp4Blocks,
            name => Codec::ggml(name).unwrap(),
        };
        let scale = vector.get("scale_bits").map(|bits| f32::from_bits(get(bits)));
        let codec = scale.into_iter().fold(codec, Codec::scaled);
        Self { codec, row: hex(vector["row"].as_str().unwrap()), width: get(&vector["width"]) }
    }

    pub fn random(codec: Codec, width: usize) -> Self {
        let mut row = vec![0; codec.row_bytes(width)];
        fastrand::Rng::with_seed(7).fill(&mut row);
        Self { codec, row, width }
    }

    pub fn decode(&self, decoder: Option<Isa>, dtype: Dtype) -> Vec<u8> {
        decode_as(&self.codec, decoder, &self.row, self.width, dtype).unwrap()
    }
}

/// Every vector's row, and a long random one of the same codec, then FP8 with row scales.
pub fn samples() -> Vec<Sample> {
    let with_random = |known: Sample| [Sample::random(known.codec.clone(), 1 << 15), known];
    let vectors = load("quantised-rows");
    each(&vectors)
        .map(Sample::from_vector)
        .flat_map(with_random)
        .chain(fp8_rows())
        .chain([finite(Codec::Mxfp8)])
        .collect()
}

/// A row for one of the codecs that refuse what is not finite.
pub fn finite(codec: Codec) -> Sample {
    let mut sample = Sample::random(codec, 1024);
    for byte in &mut sample.row {
        *byte &= 0xF6;
    }
    sample
}

/// Every code under a row's scale that is ordinary, subnormal, huge, negative or NaN.
fn fp8_rows() -> impl Iterator<Item = Sample> {
    [0x3951_8001u32, 0x0003_0001, 0x7F7F_0000, 0xBF80_0000, 0x7FC1_0000].into_iter().flat_map(|scale| {
        [2, 4].map(|scale_bytes| Sample {
            codec: Codec::Fp8Rows { scale_bytes },
            row: (0..=u8::MAX).chain(scale.to_le_bytes().into_iter().skip(4 - scale_bytes)).collect(),
            width: 256,
        })
    })
}

pub fn assert_vectors_match(decoder: Option<Isa>) {
    for vector in each(&load("quantised-rows")) {
        let sample = Sample::from_vector(vector);
        for (dtype, digest) in [(Dtype::F32, "f32_sha256"), (Dtype::Bf16, "bf16_sha256")] {
            let name = sample.codec.name();
            assert_eq!(sha256(sample.decode(decoder, dtype)), vector[digest], "{name} {dtype:?} {decoder:?}");
        }
    }
}

#[test]
fn the_reference_vectors_match_on_every_decoder() {
    decoders().into_iter().for_each(assert_vectors_match);
}

#[test]
fn every_decoder_agrees_with_the_oracle_on_random_rows() {
    for (sample, dtype) in samples().iter().flat_map(|sample| [(sample, Dtype::F32), (sample, Dtype::Bf16)]) {
        let expected = sample.decode(None, dtype);
        for decoder in decoders().into_iter().filter(Option::is_some) {
            assert!(
                sample.decode(decoder, dtype) == expected,
                "{} {dtype:?} {decoder:?}",
                sample.codec.name()
            );
        }
    }
}

#[test]
fn names_and_sizes_are_those_of_the_vectors() {
    for vector in each(&load("quantised-rows")) {
        let Sample { codec, row, width } = Sample::from_vector(vector);
        assert_eq!(codec.name(), vector["type"].as_str().unwrap().to_lowercase());
        assert_eq!((codec.row_bytes(width), width % codec.width_multiple()), (row.len(), 0));
        assert!(codec.decodes());
    }
    assert!(Codec::ggml("IQ2_XXS").is_none());
}

#[test]
fn an_mxfp8_fault_names_its_place_in_the_row() {
    let mut sample = finite(Codec::Mxfp8);
    sample.row[2 * 33 + 1 + 5] = 0x7F;
    let expected = sample.codec.check(&sample.row, Dtype::Bf16).unwrap_err();
    assert!(expected.to_string().starts_with("value 69 "), "{expected}");
    for decoder in decoders() {
        assert_eq!(decode_as(&sample.codec, decoder, &sample.row, sample.width, Dtype::Bf16), Err(expected));
    }
}

#[test]
fn opaque_rows_are_delivered_as_stored() {
    let sample = Sample::random(Codec::Opaque, 37);
    assert!(!sample.codec.decodes());
    for decoder in decoders() {
        assert_eq!(sample.decode(decoder, Dtype::Raw), sample.row);
    }
}
