use std::os::unix::fs::FileExt;

use understage::{Config, Dtype, Engine, ErrorKind, Gather, Rows, Sequence};

use crate::support::{Model, WAIT, deployments, distinct_tokens, tokens};

const UNTOUCHED: u8 = 0xEE;

fn subset(random: &mut fastrand::Rng, count: usize) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..count).collect();
    random.shuffle(&mut indices);
    indices.truncate(if random.bool() { count } else { random.usize(1..=count) });
    indices
}

/// A ragged, masked, strided gather of some tables and heads, into the engine's own buffer.
pub fn check_random_gather(model: &Model, engine: &Engine, seed: u64) {
    let random = &mut fastrand::Rng::with_seed(seed);
    let all = model.checkpoint.tables();
    let texts: Vec<(Vec<u32>, Vec<bool>, usize)> = (0..random.usize(0..4))
        .map(|_| {
            let len = if random.bool() { random.usize(0..4) } else { random.usize(0..90) };
            let mask = (0..len).map(|_| random.u8(0..6) > 0).collect();
            (tokens(random, len, all[0].vocab_size()), mask, random.usize(0..=len.min(20)))
        })
        .collect();
    let sequences: Vec<_> = texts
        .iter()
        .map(|(text, mask, cut)| Sequence::new(&text[..*cut], &text[*cut..]).mask(mask))
        .collect();
    let dtype = [Dtype::Raw, Dtype::Bf16, Dtype::F32][random.usize(0..3)];
    let tables = subset(random, all.len());
    let heads = subset(random, all[0].heads());
    let gap = 4 * random.usize(0..3);

    let row = all[0].row_bytes(dtype);
    let mut expected = Vec::new();
    for (text, mask, cut) in &texts {
        // The oracle sees each text whole, so the cut must not matter.
        let whole = model.oracle.gather(&Sequence::new(&[], text).mask(mask), dtype).unwrap();
        for token in whole.chunks(all.len() * all[0].heads() * row).skip(*cut) {
            for table in &tables {
                for head in &heads {
                    expected.extend(&token[(table * all[0].heads() + head) * row..][..row]);
                }
            }
            expected.resize(expected.len() + gap, 0);
        }
    }
    expected.truncate(expected.len().saturating_sub(gap));

    let gather = Gather::new(&sequences, dtype)
        .tables(&tables)
        .heads(&heads)
        .stride(tables.len() * heads.len() * row + gap);
    let ticket =
        engine.submit_gather(&gather, engine.buffer(engine.gather_len(&gather).unwrap()).unwrap()).unwrap();
    let completion = engine.wait_for(ticket, WAIT).unwrap();
    completion.result.unwrap();
    assert!(completion.buffer.unwrap().into_vec().unwrap() == expected, "seed {seed}, {engine:?}");
}

#[test]
fn every_deployment_matches_the_oracle() {
    for model in [Model::qwen(false), Model::qwen(true), Model::deepseek()] {
        for (index, mut config) in deployments(1).into_iter().enumerate() {
            config.io.max_row_gap = [0, 512, 8192][index % 3];
            let engine = model.engine(&config);
            for seed in 0..12 {
                check_random_gather(&model, &engine, 100 * index as u64 + seed);
            }
        }
    }
}

#[test]
fn rows_by_id_reach_every_row_and_leave_the_gaps_alone() {
    for model in [Model::qwen(false), Model::deepseek()] {
        let index = model.checkpoint.tables().len() - 1;
        let table = &model.checkpoint.tables()[index];
        let ids: Vec<u64> = (0..table.rows()).rev().chain([0, 0, table.rows() - 1]).collect();
        let row = table.row_bytes(Dtype::Raw);
        let expected: Vec<u8> = ids
            .iter()
            .flat_map(|&id| model.oracle.row(index, id, Dtype::Raw).unwrap().into_iter().chain([UNTOUCHED]))
            .collect();
        for config in &deployments(1)[..2] {
            let engine = model.engine(config);
            let mut out = vec![UNTOUCHED; expected.len()];
            engine.rows(&Rows::new(index, &ids, Dtype::Raw).stride(row + 1), &mut out).unwrap();
            assert!(out == expected);
            assert!(engine.stats().reads < ids.len() as u64 / 10, "neighbours are merged");
        }
    }
}

#[test]
fn repeats_and_masked_positions_cost_no_reads() {
    let model = Model::deepseek();
    let mut config = Config::default();
    config.rows.cache_mib = Some(0);
    config.rows.batch_tokens = 2048;
    let engine = model.engine(&config);
    let reads = |tokens: &[u32], text: bool| {
        let before = engine.stats().reads;
        let mask = vec![text; tokens.len()];
        let mut out = vec![UNTOUCHED; tokens.len() * 48 * 264];
        engine.gather(&Gather::new(&[Sequence::new(&[], tokens).mask(&mask)], Dtype::Raw), &mut out).unwrap();
        assert_eq!(out.iter().all(|&byte| byte == 0), !text);
        engine.stats().reads - before
    };
    assert_eq!(reads(&[9; 2048], true), reads(&[9; 4], true));
    assert_eq!(reads(&distinct_tokens(100), false), 0);
}

#[test]
fn a_bad_request_writes_nothing() {
    let model = Model::qwen(false);
    let engine = model.engine(&Config::default());
    let mut text = distinct_tokens(3000);
    let mut out = vec![UNTOUCHED; text.len() * 2560];
    let mut refusal = |gather: Gather<'_>| engine.gather(&gather, &mut out).unwrap_err().to_string();
    let good = [Sequence::new(&[], &text)];
    let raw = Gather::new(&good, Dtype::Raw);
    assert_eq!(
        refusal(Gather::new(&good, Dtype::Bf16)),
        "the destination has 7680000 bytes, expected at least 15360000"
    );
    assert_eq!(
        refusal(raw.stride(100)),
        "the stride is 100 bytes, expected a multiple of 1 that is at least 2560"
    );
    assert!(refusal(raw.stride(usize::MAX)).starts_with("the destination has"));
    assert_eq!(refusal(raw.tables(&[1])), "there is no table 1, expected an index below 1");
    assert_eq!(refusal(raw.heads(&[3, 3])), "head 3 is listed twice");
    assert!(refusal(Gather::new(&[good[0].mask(&[true])], Dtype::Raw)).contains("the mask has 1 entries"));
    text[2999] = 248_320;
    assert_eq!(
        refusal(Gather::new(&[Sequence::new(&[], &text)], Dtype::Raw)),
        "sequence 0: token 248320 at position 2999 is outside the vocabulary, expected an id below 248320"
    );

    let ids = [0, model.checkpoint.tables()[0].rows()];
    let rejected = engine.submit_rows(&Rows::new(0, &ids, Dtype::Raw), out.into()).unwrap_err();
    assert_eq!(rejected.error.kind(), ErrorKind::Request);
    assert!(rejected.buffer.into_vec().unwrap().iter().all(|&byte| byte == UNTOUCHED));
    assert_eq!(engine.stats().reads, 0);
}

/// The last row of the last table ends the file, and its last byte is a scale.
pub fn spoil_last_row(model: &mut Model) -> u64 {
    let file = std::fs::File::options().write(true).open(&model.path).unwrap();
    file.write_all_at(&[255], file.metadata().unwrap().len() - 1).unwrap();
    model.checkpoint = understage::Checkpoint::open(&model.path).unwrap();
    model.checkpoint.tables()[1].rows() - 1
}

#[test]
fn an_invalid_row_fails_only_the_requests_that_decode_it() {
    let mut model = Model::deepseek();
    let last = spoil_last_row(&mut model);
    for config in deployments(1) {
        let engine = model.engine(&config);
        let mut out = [0; 1024];
        let error = engine.rows(&Rows::new(1, &[5, last], Dtype::Bf16), &mut out).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidRow);
        assert!(
            error.to_string().contains(&format!("tensor blk.14.engram_embd.weight, row {last}: value 224")),
            "{error}"
        );
        engine.rows(&Rows::new(1, &[5, last - 1], Dtype::Bf16), &mut out).unwrap();
        engine.rows(&Rows::new(1, &[last], Dtype::Raw), &mut out).unwrap();
        assert_eq!(out[263], 255);
    }
}
