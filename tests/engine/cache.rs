//! The row cache, hints for it, and keeping the drive awake.

use std::time::Duration;

use understage::{CancelToken, Config, Dtype, Engine, ErrorKind, Gather, Pipeline, Rows, Sequence};

use crate::queue::{inline_with, submit};
use crate::support::{Model, WAIT, config, deployments, distinct_tokens, wait_until};

/// The reads that a gather of `text` costs. Its rows are checked against the oracle.
fn reads(model: &Model, engine: &Engine, text: &[u32]) -> u64 {
    let before = engine.stats().reads;
    let sequence = [Sequence::new(&[], text)];
    let expected = model.oracle.gather(&sequence[0], Dtype::Raw).unwrap();
    let mut rows = vec![0; expected.len()];
    engine.gather(&Gather::new(&sequence, Dtype::Raw), &mut rows).unwrap();
    assert!(rows == expected);
    engine.stats().reads - before
}

/// With no merging, every row is a read unless it shares its sectors with another.
fn unmerged(mut config: Config) -> Config {
    config.io.max_row_read = 512;
    config
}

/// Polls the engine meanwhile, because an inline one works only when it is called.
fn drive_until(engine: &Engine, expected: &str, condition: impl Fn() -> bool) {
    wait_until(expected, || {
        assert!(engine.poll().is_none());
        condition()
    });
}

#[test]
fn an_ngram_is_read_once_across_requests_and_sequences() {
    for model in [Model::qwen(false), Model::deepseek()] {
        for config in deployments(1) {
            let engine = model.engine(&config);
            let text = distinct_tokens(200);
            assert!(reads(&model, &engine, &text) > 200);
            assert_eq!(reads(&model, &engine, &text[..150]), 0);
            // Only the n-grams that reach back to the start are new.
            assert!((1..=6 * 8 * 2).contains(&reads(&model, &engine, &text[100..])));
            assert!(engine.stats().rows_from_cache >= 240 * 16);
        }
    }
}

#[test]
fn requests_join_the_reads_in_flight() {
    let model = Model::qwen(false);
    let text = distinct_tokens(40);
    let sequence = [Sequence::new(&[], &text)];
    for config in deployments(1) {
        let alone = reads(&model, &model.engine(&config), &text);
        let engine = model.engine(&config);
        for ticket in [0; 3].map(|_| submit(&engine, &Gather::new(&sequence, Dtype::Raw))) {
            let rows = engine.wait_for(ticket, WAIT).unwrap().buffer.unwrap().into_vec().unwrap();
            assert!(rows == model.oracle.gather(&sequence[0], Dtype::Raw).unwrap());
        }
        assert_eq!(engine.stats().reads, alone);
    }
}

/// An inline engine does a bounded amount of work in each call. With one read at a time, the first
/// request is therefore still reading when the second has been through the deduper.
#[test]
fn a_request_survives_the_cancellation_of_the_one_that_it_joined() {
    let model = Model::qwen(false);
    let config = config(inline_with("reads = 1"), 1);
    let text = distinct_tokens(200);
    let sequence = [Sequence::new(&[], &text)];
    let gather = Gather::new(&sequence, Dtype::Raw);
    let expected = model.oracle.gather(&sequence[0], Dtype::Raw).unwrap();
    let alone = reads(&model, &model.engine(&config), &text);
    for cancels in [false, true] {
        let engine = model.engine(&config);
        let token = CancelToken::new();
        let first = submit(&engine, &gather.cancel_on(&token));
        let second = submit(&engine, &gather);
        let served_by =
            |actor| engine.profile().iter().find(|stage| stage.actor == actor).unwrap().service.count();
        assert_eq!(served_by("deduper"), 2);
        assert_eq!(served_by("reader"), 0);
        if cancels {
            token.cancel();
        }
        let completion = engine.wait_for(second, WAIT).unwrap();
        completion.result.unwrap();
        assert!(completion.buffer.unwrap().into_vec().unwrap() == expected);
        let first_result = engine.wait_for(first, WAIT).unwrap().result;
        if cancels {
            assert_eq!(first_result.unwrap_err().kind(), ErrorKind::Cancelled);
        } else {
            // Nothing was cached yet, so only by joining can the second have read nothing.
            first_result.unwrap();
            assert_eq!(engine.stats().reads, alone);
        }
    }
}

/// With threads, the cancellation may come before the join, during it or after the reads.
#[test]
fn a_request_is_served_whenever_an_identical_one_is_cancelled() {
    let model = Model::qwen(false);
    let text = distinct_tokens(48);
    let sequence = [Sequence::new(&[], &text)];
    for config in deployments(1) {
        let engine = model.engine(&config);
        let token = CancelToken::new();
        let first = submit(&engine, &Gather::new(&sequence, Dtype::Raw).cancel_on(&token));
        let second = submit(&engine, &Gather::new(&sequence, Dtype::Raw));
        token.cancel();
        let rows = engine.wait_for(second, WAIT).unwrap().buffer.unwrap().into_vec().unwrap();
        assert!(rows == model.oracle.gather(&sequence[0], Dtype::Raw).unwrap());
        if let Err(error) = engine.wait_for(first, WAIT).unwrap().result {
            assert_eq!(error.kind(), ErrorKind::Cancelled);
        }
    }
}

#[test]
fn a_long_prefill_of_new_text_flushes_nothing_in_use() {
    let model = Model::qwen(false);
    let mut config = Config::default();
    config.rows.cache_mib = Some(1);
    let engine = model.engine(&config);
    let in_use = distinct_tokens(60);
    assert!(reads(&model, &engine, &in_use) > 0);
    reads(&model, &engine, &in_use);
    reads(&model, &engine, &Vec::from_iter(1000..5000));
    assert_eq!(reads(&model, &engine, &in_use), 0);
}

#[test]
fn hinted_rows_are_read_once() {
    let model = Model::qwen(false);
    let text = distinct_tokens(40);
    for config in deployments(1).into_iter().map(unmerged) {
        let alone = reads(&model, &model.engine(&config), &text);
        let engine = model.engine(&config);
        engine.hint_gather(&Gather::new(&[Sequence::new(&[], &text)], Dtype::Raw)).unwrap();
        drive_until(&engine, "the hint has started a read", || engine.stats().reads > 0);
        reads(&model, &engine, &text);
        assert_eq!(engine.stats().reads, alone);

        let rows = Rows::new(0, &[5, 5000], Dtype::Raw);
        engine.hint_rows(&rows).unwrap();
        drive_until(&engine, "both hinted rows are read", || engine.stats().reads == alone + 2);
        engine.rows(&rows, &mut [0; 320]).unwrap();
        assert_eq!(engine.stats().reads, alone + 2);
    }
}

#[test]
fn keep_alive_reads_start_with_the_first_real_one() {
    let model = Model::qwen(false);
    let mut config = Config::default();
    config.io.keep_alive_ms = 1;
    let engine = model.engine(&config);
    assert!(engine.wait(Duration::from_millis(20)).is_none());
    assert_eq!(engine.stats().keep_alive_reads, 0);
    let real = reads(&model, &engine, &[7]);
    drive_until(&engine, "there are three keep-alive reads", || engine.stats().keep_alive_reads >= 3);
    assert_eq!(engine.stats().reads, real);

    config.pipeline = Pipeline::inline();
    assert_eq!(Engine::open(&model.checkpoint, &config).unwrap_err().kind(), ErrorKind::Config);
}
