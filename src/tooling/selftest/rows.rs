//! Rows into the engine's own buffers, on any device.

use anyhow::{Result, ensure};

use super::rig::{Model, Rig, compare, expect};
use crate::{
    CancelToken, Config, Dtype, Engine, Error, ErrorKind, Gather, OpenOptions, Pipeline, RawCheckpoint,
    RawTable, Rows, Sequence,
};

/// Each encoding's name, and the stored bytes of a row of 768 values.
#[rustfmt::skip]
const ENCODINGS: [(&str, usize); 23] = [
    ("bf16", 1536), ("e4m3", 768), ("e4m3_e8m0_32_row264", 792), ("nvfp4", 432), ("f32", 3072), ("f16", 1536),
    ("q8_0", 816), ("q4_0", 432), ("q4_1", 480), ("q5_0", 528), ("q5_1", 576), ("iq4_nl", 432), ("mxfp4", 408),
    ("q2_k", 252), ("q3_k", 330), ("q4_k", 432), ("q5_k", 528), ("q6_k", 630),
    ("e4m3_row_bf16", 770), ("e4m3_row_f32", 772), ("iq4_xs", 408), ("mxfp8", 792), ("e2m1_e8m0_32", 408),
];

/// The rows are random bytes, so NaNs, infinities and subnormals are among their values and scales.
pub(super) fn codecs(rig: &Rig) -> Result<String> {
    let rows = rig.rounds(1000);
    let mut description = RawCheckpoint::new();
    for (layer, (encoding, row_bytes)) in (0..).zip(ENCODINGS) {
        let mut stored = rig.bytes(rows * row_bytes);
        if matches!(encoding, "e4m3_e8m0_32_row264" | "mxfp8") {
            // These codecs refuse rows that are not finite. A byte up to 0xF5 is a finite scale.
            for byte in &mut stored {
                *byte %= 0xF6;
                *byte -= u8::from(*byte == 0x7F);
            }
        }
        let path = rig.write_file(encoding, [stored])?;
        let table = RawTable::new(layer, row_bytes).encoding(encoding).extent(path, 0, rows as u64);
        description = description.table(if matches!(encoding, "e4m3" | "nvfp4" | "q5_0") {
            table.scale(0.37)
        } else {
            table
        });
    }
    let model = Model::new(description.open()?)?;
    let engine = rig.open(&model, &rig.config())?;
    let ids = (0..rows as u64).rev().collect::<Vec<_>>();
    for (table, (encoding, _)) in ENCODINGS.iter().enumerate() {
        for dtype in [Dtype::Raw, Dtype::Bf16, Dtype::F32] {
            let expected = ids.iter().map(|&id| model.oracle.row(table, id, dtype));
            let expected = expected.collect::<crate::Result<Vec<_>>>()?.concat();
            let request = Rows::new(table, &ids, dtype);
            let mut on_host = vec![0; expected.len()];
            engine.rows(&request, &mut on_host)?;
            compare(&on_host, &expected, format_args!("{encoding} as {dtype:?} on the host"))?;
            let served = engine.rows_into(&request, engine.buffer(expected.len())?).map_err(Error::from)?;
            compare(
                &served.into_vec()?,
                &expected,
                format_args!("{encoding} as {dtype:?} on {}", rig.device),
            )?;
        }
    }
    engine.close()?;
    Ok(format!("{} encodings, {rows} rows each, as raw, BF16 and f32", ENCODINGS.len()))
}

fn gather(engine: &Engine, gather: &Gather<'_>) -> crate::Result<Vec<u8>> {
    engine.gather_into(gather, engine.buffer(engine.gather_len(gather)?)?)?.into_vec()
}

pub(super) fn check_gather(engine: &Engine, model: &Model, history: &[u32], tokens: &[u32]) -> Result<()> {
    let served = gather(engine, &Gather::new(&[Sequence::new(history, tokens)], Dtype::Bf16))?;
    let family = model.checkpoint.family();
    let pipeline = &engine.info().pipeline;
    compare(
        &served,
        &model.rows(history, tokens)?,
        format_args!("{} tokens of {family}, {pipeline}", tokens.len()),
    )
}

/// A prefill and then decode steps, in the primary context. Returns the reads that they took.
fn generate(rig: &Rig, model: &Model, config: &Config) -> Result<u64> {
    let engine = rig.open_with(model, config, OpenOptions::new())?;
    let prompt = 70 + rig.rounds(200);
    let text = rig.tokens(model, 300);
    check_gather(&engine, model, &[], &text[..prompt])?;
    for position in prompt..prompt + rig.rounds(20) {
        check_gather(&engine, model, &text[..position], &text[position..=position])?;
    }
    let reads = engine.stats().reads;
    engine.close()?;
    Ok(reads)
}

pub(super) fn gathers(rig: &Rig) -> Result<String> {
    for pipeline in [Pipeline::inline(), Pipeline::fused(), Pipeline::staged()] {
        let config = Config { pipeline, ..rig.config() };
        generate(rig, &rig.qwen, &config)?;
        generate(rig, &rig.deepseek, &config)?;
    }
    Ok("prefill and decode of both families, on three pipelines".into())
}

pub(super) fn pinned(rig: &Rig) -> Result<String> {
    let reads =
        generate(rig, &rig.qwen, &rig.pinned_config())? + generate(rig, &rig.deepseek, &rig.pinned_config())?;
    ensure!(reads == 0, "pinned tables took {reads} reads, expected none");
    Ok("both families, with no read".into())
}

pub(super) fn cache(rig: &Rig) -> Result<String> {
    let engine = rig.open(&rig.qwen, &rig.config())?;
    let tokens = rig.tokens(&rig.qwen, 100);
    check_gather(&engine, &rig.qwen, &[], &tokens)?;
    let cold = engine.stats().reads;
    check_gather(&engine, &rig.qwen, &[], &tokens)?;
    let warm = engine.stats().reads - cold;
    ensure!(warm < cold / 10, "the same tokens took {cold} reads and then {warm}, expected hardly any");
    Ok(format!("{cold} reads, and then {warm}"))
}

pub(super) fn failures(rig: &Rig) -> Result<String> {
    let model = rig.damaged("damaged-rows.gguf", 7)?;
    let engine = rig.open(&model, &rig.config())?;
    let cancel = CancelToken::new();
    cancel.cancel();
    let outside = [model.vocab_size()];
    let [damaged, outside, valid] = [&[7], &outside, &[8]].map(|tokens| [Sequence::new(&[], tokens)]);
    for (request, kind, what) in [
        (Gather::new(&damaged, Dtype::Bf16), ErrorKind::InvalidRow, "a damaged row"),
        (Gather::new(&outside, Dtype::Bf16), ErrorKind::Request, "a token outside the vocabulary"),
        (Gather::new(&valid, Dtype::Bf16).cancel_on(&cancel), ErrorKind::Cancelled, "a cancelled request"),
    ] {
        expect(gather(&engine, &request), Some(kind), what)?;
        check_gather(&engine, &model, &[], &[8])?;
    }
    Ok("a damaged row, a bad token and a cancellation each fail alone".into())
}
