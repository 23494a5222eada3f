//! Long runs leave nothing behind. `UNDERSTAGE_SOAK_SECONDS=600` gives the full length.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use understage::unstable::synth::DeepSeek;
use understage::{Acquire, CancelToken, Dtype, Engine, ErrorKind, Gather, Pipeline, Sequence};

use crate::process::{assert_library_threads_at_most, descriptor_count, library_threads, status_mib};
use crate::queue::{close_while_busy, submit};
use crate::support::{Model, WAIT, config, deployments, distinct_tokens, rerun_in_child, tokens};

fn long_run() -> Option<Duration> {
    Some(Duration::from_secs(std::env::var("UNDERSTAGE_SOAK_SECONDS").ok()?.parse().unwrap()))
}

#[derive(Debug)]
struct Footprint {
    rss_mib: u64,
    descriptors: usize,
    library_threads: usize,
}

impl Footprint {
    fn now() -> Self {
        Self {
            rss_mib: status_mib("VmRSS:"),
            descriptors: descriptor_count(),
            library_threads: library_threads().len(),
        }
    }
}

/// How much the allocator's free lists may add to the resident memory.
const ALLOCATOR_SLACK_MIB: u64 = 16;

fn assert_flat(before: &Footprint) {
    assert_library_threads_at_most(before.library_threads);
    let after = Footprint::now();
    eprintln!("from {before:?} to {after:?}");
    assert!(after.rss_mib <= before.rss_mib + ALLOCATOR_SLACK_MIB);
    assert!(after.descriptors <= before.descriptors);
}

fn act(model: &Model, engine: &Engine, random: &mut fastrand::Rng) {
    let token = CancelToken::new();
    let layer = random.u32(0..2);
    let length = random.usize(0..1 << 5) >> random.u8(..5);
    let cancels = random.u8(..4) == 0;
    let text = tokens(random, length, 99_000);
    let ids = [0; 3].map(|_| random.u32(0..32));
    let sequence = [Sequence::new(&[], &text)];
    let acquire = Acquire::new(layer, &ids).cancel_on(&token);
    let gather = Gather::new(&sequence, Dtype::Raw).cancel_on(&token);
    let ticket = match random.u8(..8) {
        0 => return engine.hint_gather(&gather).unwrap(),
        1 => return engine.hint_experts(&acquire).unwrap(),
        2 => {
            for lease in engine.waves(&acquire).unwrap() {
                model.assert_holds_experts(layer, &lease.unwrap());
            }
            return;
        }
        3 | 4 => engine.submit_acquire(&acquire).unwrap(),
        _ => submit(engine, &gather),
    };
    if cancels {
        std::thread::sleep(Duration::from_micros(random.u64(..300)));
        token.cancel();
    }
    let completion = engine.wait_for(ticket, WAIT).unwrap();
    match (completion.result, completion.lease, completion.buffer) {
        (Err(error), ..) => assert!(cancels && error.kind() == ErrorKind::Cancelled, "{error}"),
        (_, Some(lease), _) => model.assert_holds_experts(layer, &lease),
        (_, _, rows) => assert!(
            rows.unwrap().into_vec().unwrap() == model.oracle.gather(&sequence[0], Dtype::Raw).unwrap()
        ),
    }
}

#[test]
fn eight_clients_get_right_bytes_from_an_engine_that_stays_flat() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::deepseek();
    let actions = AtomicU64::new(0);
    for pipeline in [Pipeline::fused(), Pipeline::staged(), Pipeline::inline()] {
        let mut config = config(pipeline, 24);
        config.rows.cache_mib = Some(1);
        config.rows.batch_tokens = 16;
        config.rows.decode_tokens = 2;
        let engine = model.engine(&config);
        // A slow machine does as much work as a fast one. Only a long run also has a minimum duration.
        let run = |min_actions: u32, min_duration: Duration| {
            let started = Instant::now();
            let seed = actions.load(Ordering::Relaxed);
            std::thread::scope(|scope| {
                for mut random in (0..8).map(|client| fastrand::Rng::with_seed(seed + client)) {
                    let model = &model;
                    let engine = &engine;
                    let actions = &actions;
                    scope.spawn(move || {
                        let mut done = 0;
                        while done < min_actions || started.elapsed() < min_duration {
                            act(model, engine, &mut random);
                            actions.fetch_add(1, Ordering::Relaxed);
                            done += 1;
                        }
                    });
                }
            });
        };
        let duration = long_run().unwrap_or_default() / 3;
        run(40, duration / 4);
        let before = Footprint::now();
        run(120, duration * 3 / 4);
        assert_flat(&before);
    }
    eprintln!("{actions:?} actions");
}

#[test]
fn resident_memory_stays_within_the_plan() {
    if rerun_in_child(|child| child) {
        return;
    }
    // The tables are many times the cache, and the experts many times their slots.
    let model =
        Model::new(&DeepSeek { table_bytes: Some(96 << 20), experts: 512, ..DeepSeek::small() }.blueprint());
    let mut config = config(Pipeline::fused(), 8);
    config.rows.cache_mib = Some(4);
    config.rows.batch_tokens = 64;
    let mut out = vec![1; 100 * 48 * 264];
    let before = status_mib("VmRSS:");
    let engine = model.engine(&config);
    for text in distinct_tokens(4000).chunks(100) {
        engine.gather(&Gather::new(&[Sequence::new(&[], text)], Dtype::Raw), &mut out).unwrap();
    }
    for layer in 0..2 {
        for ids in Vec::from_iter(0..512).chunks(8) {
            engine.acquire(&Acquire::new(layer, ids)).unwrap();
        }
    }
    let grown = status_mib("VmRSS:").saturating_sub(before);
    let planned = engine.info().host_bytes.div_ceil(1 << 20);
    eprintln!("grew by {grown} MiB, with {planned} MiB planned");
    assert!(grown <= planned + ALLOCATOR_SLACK_MIB);
    // Keeping what was read would have broken that bound.
    assert!(engine.stats().bytes_read >> 20 > 3 * (planned + ALLOCATOR_SLACK_MIB));
}

#[test]
fn opening_and_closing_leaves_nothing_behind() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::deepseek();
    let configs: Vec<_> = deployments(24).iter().map(|config| model.adapt(config)).collect();
    let cycle = |count: usize| {
        for (micros, config) in (0..5).cycle().zip(configs.iter().cycle()).take(count) {
            close_while_busy(
                Engine::open(&model.checkpoint, config).unwrap(),
                Duration::from_micros(100 * micros),
            );
        }
    };
    cycle(16);
    assert_library_threads_at_most(0);
    let before = Footprint::now();
    cycle(if long_run().is_some() { 1000 } else { 80 });
    assert_flat(&before);
}
