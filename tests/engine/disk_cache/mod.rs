//! The disk cache: what it saves, and what it keeps. Every row that is served is checked against the oracle.

mod harm;

use std::path::PathBuf;

use understage::{Config, Dtype, Engine, Gather, Rows, Sequence, Stats};

use crate::support::{Model, deployments};

/// A Qwen token ends two n-grams, of eight rows each.
const ROWS_PER_TOKEN: u64 = 16;
const LARGE: u64 = 64 << 20;
/// It holds about 1,400 of Qwen's n-grams.
const SMALL: u64 = 2 << 20;

fn cache_path(model: &Model) -> PathBuf {
    model.folder.path().join("cache")
}

/// With no row cache, so that every row comes from one file or the other.
fn with_cache(model: &Model, size: u64) -> Config {
    let mut config = Config::default();
    config.rows.cache_mib = Some(0);
    config.rows.disk_cache = Some(cache_path(model));
    config.rows.disk_cache_size = Some(size);
    config
}

/// Text in which no n-gram repeats, or occurs in that of another seed.
fn text(seed: u64, tokens: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..tokens).map(|_| random.u32(10..100_000)).collect()
}

fn gather(model: &Model, engine: &Engine, text: &[u32]) {
    let sequence = [Sequence::new(&[], text)];
    let expected = model.oracle.gather(&sequence[0], Dtype::Raw).unwrap();
    let mut rows = vec![0; expected.len()];
    engine.gather(&Gather::new(&sequence, Dtype::Raw), &mut rows).unwrap();
    assert!(rows == expected);
}

/// Opens an engine, lets it `work`, and closes it.
fn run(model: &Model, config: &Config, work: impl FnOnce(&Engine)) -> Stats {
    let engine = model.engine(config);
    work(&engine);
    engine.join().unwrap();
    engine.stats()
}

fn serve(model: &Model, config: &Config, text: &[u32]) -> Stats {
    run(model, config, |engine| gather(model, engine, text))
}

/// The share of a Qwen text's rows that came from the cache.
fn share_found(model: &Model, config: &Config, text: &[u32]) -> f64 {
    serve(model, config, text).rows_from_disk_cache as f64 / (text.len() as u64 * ROWS_PER_TOKEN) as f64
}

#[test]
fn after_a_restart_an_ngram_costs_at_most_one_read() {
    let text = text(0, 300);
    for (model, ngrams) in [(Model::qwen(false), 600), (Model::deepseek(), 1800)] {
        for mut config in deployments(1) {
            let _ = std::fs::remove_file(cache_path(&model));
            config.rows.disk_cache = Some(cache_path(&model));
            config.rows.disk_cache_size = Some(LARGE);
            let first = serve(&model, &config, &text);
            assert_eq!((first.rows_from_disk_cache, first.disk_cache_dropped), (0, 0));
            let second = serve(&model, &config, &text);
            assert_eq!((second.rows_from_disk_cache, second.disk_cache_bad_records), (8 * ngrams, 0));
            assert!(second.reads <= ngrams, "{second:?}");
        }
    }
}

/// Asks for the rows of these heads by id, as an engine that hashes for itself does.
fn fetch_by_id(model: &Model, engine: &Engine, text: &[u32], heads: std::ops::Range<usize>) {
    let all = model.checkpoint.tables()[0].row_ids(&Sequence::new(&[], text)).unwrap();
    let ids: Vec<u64> = all.chunks(16).flat_map(|token| &token[heads.clone()]).copied().collect();
    let expected: Vec<u8> =
        ids.iter().flat_map(|&id| model.oracle.row(0, id, Dtype::Bf16).unwrap()).collect();
    let mut rows = vec![0; expected.len()];
    engine.rows(&Rows::new(0, &ids, Dtype::Bf16), &mut rows).unwrap();
    assert!(rows == expected);
}

#[test]
fn requests_by_id_and_by_token_share_their_records() {
    let model = Model::qwen(false);
    let config = with_cache(&model, LARGE);
    let [by_token, by_id] = [0, 1].map(|seed| text(seed, 300));
    serve(&model, &config, &by_token);
    run(&model, &config, |engine| fetch_by_id(&model, engine, &by_id, 0..16));
    let stats = run(&model, &config, |engine| fetch_by_id(&model, engine, &by_token, 0..16));
    assert_eq!(stats.rows_from_disk_cache, 300 * ROWS_PER_TOKEN);
    assert_eq!(share_found(&model, &config, &by_id), 1.0);
}

#[test]
fn a_ranks_share_of_the_heads_is_cached_and_the_row_cache_still_comes_first() {
    let model = Model::qwen(false);
    let mut config = with_cache(&model, LARGE);
    config.rows.cache_mib = Some(8);
    let text = text(0, 100);
    run(&model, &config, |engine| fetch_by_id(&model, engine, &text, 4..12));
    let stats = run(&model, &config, |engine| {
        fetch_by_id(&model, engine, &text, 4..12);
        let reads = engine.stats().reads;
        fetch_by_id(&model, engine, &text, 4..12);
        fetch_by_id(&model, engine, &text, 5..6);
        assert!(reads <= 200 && engine.stats().reads == reads);
    });
    assert_eq!(stats.rows_from_disk_cache, 800);
}

#[test]
fn a_full_cache_keeps_what_is_used_most_and_takes_in_what_repeats() {
    let model = Model::qwen(false);
    let config = with_cache(&model, SMALL);
    let [popular, newcomer] = [0, 1].map(|seed| text(seed, 100));
    // Each use is a run of its own, so the counts have to outlive the process.
    for _ in 0..8 {
        serve(&model, &config, &popular);
    }
    serve(&model, &config, &text(2, 1000));
    let flood = serve(&model, &config, &text(3, 2000));
    assert!(flood.disk_cache_bytes_written < SMALL / 4, "text that never repeats is written: {flood:?}");
    // These push out all that was used once, several times over.
    for seed in 10..18 {
        let twice = text(seed, 150);
        run(&model, &config, |engine| (0..2).for_each(|_| gather(&model, engine, &twice)));
    }
    assert_eq!(share_found(&model, &config, &popular), 1.0);
    assert_eq!(share_found(&model, &config, &newcomer), 0.0);
    serve(&model, &config, &newcomer);
    // About an eighth are missed, because two n-grams may share the spot in which a first sighting is noted.
    let share = share_found(&model, &config, &newcomer);
    assert!(share > 0.7, "{share}");
    assert!(cache_path(&model).metadata().unwrap().len() <= SMALL);
}

#[test]
fn engines_that_share_the_file_keep_each_others_records() {
    let model = Model::qwen(false);
    let config = with_cache(&model, LARGE);
    let texts = [0, 1, 2].map(|seed| text(seed, 1500));
    let engines = [(); 3].map(|()| model.engine(&config));
    std::thread::scope(|scope| {
        for (engine, text) in engines.into_iter().zip(&texts) {
            let model = &model;
            scope.spawn(move || {
                gather(model, &engine, text);
                engine.close().unwrap();
            });
        }
    });
    for text in &texts {
        assert_eq!(share_found(&model, &config, text), 1.0);
    }
}

#[test]
fn a_new_size_keeps_what_fits_and_no_size_keeps_the_last() {
    let model = Model::qwen(false);
    let text = text(0, 300);
    serve(&model, &with_cache(&model, LARGE), &text);
    for size in [2 * LARGE, LARGE / 2] {
        assert_eq!(share_found(&model, &with_cache(&model, size), &text), 1.0);
        assert!(cache_path(&model).metadata().unwrap().len() <= size);
    }
    let mut config = with_cache(&model, 0);
    config.rows.disk_cache_size = None;
    assert_eq!(share_found(&model, &config, &text), 1.0);
    assert!(cache_path(&model).metadata().unwrap().len() <= LARGE / 2);
}

#[test]
fn its_index_is_in_the_plan_and_a_plan_makes_no_file() {
    let model = Model::qwen(false);
    let mut config = with_cache(&model, 4 << 30);
    let plan = Engine::plan(&model.checkpoint, &config).unwrap();
    let (_, bytes) = plan.host.iter().find(|(purpose, _)| *purpose == "disk cache index").unwrap();
    assert!((60 << 20..70 << 20).contains(bytes), "{bytes}");
    config.memory.total = Some(60 << 20);
    let refusal = Engine::open(&model.checkpoint, &model.adapt(&config)).unwrap_err();
    assert!(refusal.to_string().contains("disk cache index"), "{refusal}");
    assert!(!cache_path(&model).exists());
}
