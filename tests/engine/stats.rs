//! The statistics that an operator reads, against what the test knows that it did.

use std::time::{Duration, Instant};

use understage::{Acquire, CancelToken, Config, Dtype, Engine, Pipeline, Policy, Rows};

use crate::failing_reads::{failing, fetch_row};
use crate::interposed::{Interposed, with_pread};
use crate::support::{Model, WAIT, config, report_skip, rerun_in_child, wait_until, with_experts};

fn fetch_rows(engine: &Engine, ids: &[u64]) {
    engine.rows(&Rows::new(0, ids, Dtype::Raw), &mut vec![0; ids.len() * 264]).unwrap();
}

#[test]
fn useful_bytes_are_the_distinct_rows_and_experts_that_were_read() {
    let model = Model::deepseek();
    let engine = model.engine(&config(Pipeline::fused(), 4));
    fetch_rows(&engine, &[1, 900, 1, 2]);
    fetch_rows(&engine, &[2, 3]);
    assert_eq!(engine.stats().useful_bytes, 4 * 264);
    engine.acquire(&Acquire::new(0, &[3, 9, 3])).unwrap();
    let expert = model.oracle.expert(&model.checkpoint.expert_banks()[0], 3).unwrap();
    let stats = engine.stats();
    assert_eq!(stats.useful_bytes, 4 * 264 + 2 * expert.len() as u64);
    assert!(stats.useful_bytes <= stats.bytes_read);
}

#[test]
fn misses_and_evictions_are_counted_by_layer() {
    let model = Model::deepseek();
    let engine =
        model.engine(&with_experts(config(Pipeline::fused(), 2), |experts| experts.policy = Policy::Lru));
    for (layer, ids) in [(0, [1, 2]), (1, [1, 1]), (0, [2, 3]), (0, [4, 5]), (1, [1, 1])] {
        engine.acquire(&Acquire::new(layer, &ids)).unwrap();
    }
    let layers: Vec<_> = engine.layer_stats().iter().map(|of| (of.layer, of.requests, of.misses)).collect();
    assert_eq!(layers, [(0, 6, 5), (1, 2, 1)]);
    let stats = engine.stats();
    assert_eq!((stats.expert_requests, stats.expert_misses, stats.expert_evictions), (8, 6, 3));
}

#[test]
fn a_row_hint_is_used_once_or_wasted() {
    let model = Model::deepseek();
    let mut config = Config::default();
    config.rows.cache_mib = Some(1);
    let engine = model.engine(&config);
    engine.hint_rows(&Rows::new(0, &[0, 1, 2, 3, 4], Dtype::Raw)).unwrap();
    wait_until("the hint has been read", || engine.stats().useful_bytes == 5 * 264);
    fetch_rows(&engine, &[0, 1]);
    fetch_rows(&engine, &[0, 1]);
    let stats = engine.stats();
    assert_eq!((stats.row_hints_used, stats.row_hints_wasted, stats.row_evictions), (2, 0, 0));

    // Rows that are used twice displace everything.
    let others: Vec<u64> = (10..12_010).collect();
    for ids in others.chunks(100) {
        fetch_rows(&engine, ids);
        fetch_rows(&engine, ids);
    }
    let stats = engine.stats();
    assert_eq!((stats.row_hints_used, stats.row_hints_wasted), (2, 3));
    assert!((12_005 - (1 << 20) / 264..12_005).contains(&stats.row_evictions), "{stats:?}");

    config.rows.cache_mib = Some(0);
    let engine = model.engine(&config);
    engine.hint_rows(&Rows::new(0, &[0], Dtype::Raw)).unwrap();
    assert_eq!(engine.stats().hints_dropped, 1);
}

#[test]
fn an_expert_hint_is_used_or_wasted() {
    let model = Model::unaligned();
    let engine = model.engine(&config(Pipeline::fused(), 32));
    engine.hint_experts(&Acquire::new(0, &[1, 2, 3])).unwrap();
    let expert_bytes = model.checkpoint.expert_banks()[0].expert_bytes() as u64;
    wait_until("the hint has been read", || engine.stats().useful_bytes == 3 * expert_bytes);
    engine.acquire(&Acquire::new(0, &[2])).unwrap();
    assert_eq!((engine.stats().expert_hints_used, engine.stats().expert_hints_wasted), (1, 0));
    // This needs all the staging.
    engine.acquire(&Acquire::new(1, &Vec::from_iter(0..32))).unwrap();
    assert_eq!((engine.stats().expert_hints_used, engine.stats().expert_hints_wasted), (1, 2));
}

#[test]
fn errors_and_retries_are_counted_but_cancellations_and_refusals_are_not() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::deepseek();
    let engine = model.engine(&with_pread(config(Pipeline::fused(), 1)));
    let counts = || {
        let stats = engine.stats();
        (stats.read_retries, stats.read_errors, stats.failed_requests)
    };
    let token = CancelToken::new();
    token.cancel();
    engine.acquire(&Acquire::new(0, &[1]).cancel_on(&token)).unwrap_err();
    engine.acquire(&Acquire::new(0, &[999])).unwrap_err();
    assert_eq!(counts(), (0, 0, 0));

    let busy_disk = failing(3, libc::EAGAIN);
    fetch_row(&model, &engine, 0).unwrap();
    drop(busy_disk);
    assert_eq!(counts(), (3, 0, 0));

    let bad_disk = failing(2, libc::EIO);
    fetch_row(&model, &engine, 100).unwrap_err();
    let ticket = engine.submit_rows(&Rows::new(0, &[200], Dtype::Raw), vec![0; 264].into()).unwrap();
    engine.wait_for(ticket, WAIT).unwrap().result.unwrap_err();
    drop(bad_disk);
    assert_eq!(counts(), (3, 2, 2));

    let _all_slots = engine.acquire(&Acquire::new(0, &[1])).unwrap();
    engine.acquire(&Acquire::new(0, &[2])).unwrap_err();
    assert_eq!(counts(), (3, 2, 2));
}

#[test]
fn a_stall_is_a_wait_for_a_request_that_is_running() {
    if rerun_in_child(|child| child) {
        return;
    }
    const STALL: Duration = Duration::from_millis(20);
    let model = Model::deepseek();
    let engine = model.engine(&with_pread(config(Pipeline::fused(), 1)));
    let stalls = || [engine.stats().row_stall_ns, engine.stats().expert_stall_ns].map(Duration::from_nanos);
    assert!(engine.wait(STALL).is_none());
    assert_eq!(stalls(), [Duration::ZERO; 2]);

    let held = Interposed::holding_reads();
    let started = Instant::now();
    let ticket = engine.submit_acquire(&Acquire::new(0, &[1])).unwrap();
    assert!(engine.wait_for(ticket, STALL).is_none());
    drop(held);
    engine.wait(WAIT).unwrap().result.unwrap();
    let [rows, experts] = stalls();
    assert!(rows.is_zero() && (STALL..=started.elapsed()).contains(&experts), "{rows:?} {experts:?}");

    // A thread that was waiting already is stalled only from the submit on.
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| engine.wait(WAIT).unwrap().result.unwrap());
        std::thread::sleep(STALL);
        let started = Instant::now();
        engine.submit_rows(&Rows::new(0, &[0], Dtype::Raw), vec![0; 264].into()).unwrap();
        waiter.join().unwrap();
        assert!(!stalls()[0].is_zero() && stalls()[0] <= started.elapsed(), "{:?}", stalls());
    });
    assert_eq!(stalls()[1], experts);
}

#[test]
fn a_late_fallback_from_direct_io_shows_in_the_info_and_the_statistics() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::qwen(false);
    let engine = model.engine(&with_pread(Config::default()));
    let before = engine.info();
    if !before.direct_io {
        return report_skip("the file system has no direct I/O");
    }
    let _refusing = Interposed::new(|read| read.is_direct.then_some(libc::EINVAL));
    for id in [0, 50] {
        fetch_row(&model, &engine, id).unwrap();
    }
    let after = engine.info();
    assert!(before.direct_io && !after.direct_io);
    let [warning] = &after.warnings[before.warnings.len()..] else { panic!("{after:?}") };
    assert!(warning.contains(model.path.to_str().unwrap()) && warning.contains("page cache"), "{warning}");
    assert_eq!((engine.stats().direct_io_fallbacks, engine.stats().read_errors), (1, 0));
}
