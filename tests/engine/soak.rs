//! Long runs leave nothing behind. `UNDERSTAGE_SOAK_SECONDS=600` makes them as long as they should be.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use understage::{Acquire, CancelToken, Dtype, Engine, ErrorKind, Gather, Pipeline, Sequence};

use crate::queue::{close_while_busy, submit};
use crate::support::{Model, WAIT, config, deployments, rerun_in_child, status_mib, tokens};

fn long_run() -> Option<Duration> {
    Some(Duration::from_secs(std::env::var("UNDERSTAGE_SOAK_SECONDS").ok()?.parse().unwrap()))
}

/// RSS in MiB, descriptors and threads.
fn footprint() -> [u64; 3] {
    let count = |folder| std::fs::read_dir(folder).unwrap().count() as u64;
    [status_mib("VmRSS:"), count("/proc/self/fd"), count("/proc/self/task")]
}

/// The allocator's free lists come and go.
fn assert_flat(before: [u64; 3]) {
    let deadline = Instant::now() + Duration::from_secs(5);
    // A thread that has been joined is still listed for a moment.
    while footprint()[2] > before[2] && Instant::now() < deadline {
        std::thread::yield_now();
    }
    let after = footprint();
    eprintln!("RSS in MiB, descriptors and threads: from {before:?} to {after:?}");
    assert!(after[0] <= before[0] + 16 && after[1] <= before[1] && after[2] <= before[2]);
}

fn act(model: &Model, engine: &Engine, random: &mut fastrand::Rng) {
    let (token, layer) = (CancelToken::new(), random.u32(0..2));
    let (length, cancels) = (random.usize(0..1 << 5) >> random.u8(..5), random.u8(..4) == 0);
    let (text, ids) = (tokens(random, length, 99_000), [0; 3].map(|_| random.u32(0..32)));
    let (sequence, acquire) = ([Sequence::new(&[], &text)], Acquire::new(layer, &ids).cancel_on(&token));
    let gather = Gather::new(&sequence, Dtype::Raw).cancel_on(&token);
    let ticket = match random.u8(..8) {
        0 => return engine.hint_gather(&gather).unwrap(),
        1 => return engine.hint_experts(&acquire).unwrap(),
        2 => {
            return engine
                .waves(&acquire)
                .unwrap()
                .for_each(|lease| model.assert_holds_experts(layer, &lease.unwrap()));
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
    let (model, actions) = (Model::deepseek(), AtomicU64::new(0));
    for pipeline in [Pipeline::fused(), Pipeline::staged(), Pipeline::inline()] {
        let mut config = config(pipeline, 24);
        (config.rows.cache_mib, config.rows.batch_tokens, config.rows.decode_tokens) = (Some(1), 16, 2);
        let (engine, length) = (model.engine(&config), long_run().unwrap_or(Duration::from_secs(3)) / 3);
        let run = |length: Duration| {
            let (started, seed) = (Instant::now(), actions.load(Ordering::Relaxed));
            std::thread::scope(|scope| {
                for mut random in (0..8).map(|client| fastrand::Rng::with_seed(seed + client)) {
                    let (model, engine, actions) = (&model, &engine, &actions);
                    scope.spawn(move || {
                        while started.elapsed() < length {
                            act(model, engine, &mut random);
                            actions.fetch_add(1, Ordering::Relaxed);
                        }
                    });
                }
            });
        };
        run(length / 4);
        let before = footprint();
        run(length * 3 / 4);
        assert_flat(before);
    }
    eprintln!("{actions:?} actions");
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
    let before = footprint();
    cycle(if long_run().is_some() { 1000 } else { 80 });
    assert_flat(before);
}
