//! Waves that are handed over as they land, polled for, cancelled, and shared among threads.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use understage::unstable::synth::DeepSeek;
use understage::{Acquire, Engine, ErrorKind, Pipeline, Priority};

use crate::interposed::{Interposed, with_pread};
use crate::support::{Model, config, config_from_memory, rerun_in_child, wait_until};

fn is_readable(engine: &Engine) -> bool {
    poll(&mut [PollFd::new(engine.completion_fd().unwrap(), PollFlags::POLLIN)], 0u8).unwrap() == 1
}

#[test]
fn experts_overtake_a_slow_one_and_the_eventfd_announces_it() {
    if rerun_in_child(|child| child) {
        return;
    }
    static IS_LET_GO: AtomicBool = AtomicBool::new(false);
    let model = Model::deepseek();
    let engine = model.engine(&with_pread(config_from_memory(3 << 20)));
    let first_plane = model.checkpoint.expert_banks()[0].planes()[0].tensor();
    let slow = model
        .checkpoint
        .external_tensors()
        .find(|tensor| tensor.name() == first_plane)
        .unwrap()
        .range()
        .start;
    let _slow_first_expert = Interposed::new(move |read| {
        wait_until("the read is let go", || read.offset != slow || IS_LET_GO.load(SeqCst));
        None
    });
    let mut waves = engine.waves(&Acquire::new(0, &[0, 8, 16, 24]).in_landing_order()).unwrap();
    for lease in waves.by_ref().take(3).map(Result::unwrap) {
        assert!(matches!(lease.ids(), [8 | 16 | 24]));
        model.assert_holds_experts(0, &lease);
    }
    assert!(waves.try_next(Duration::from_millis(5)).is_pending() && !is_readable(&engine));
    IS_LET_GO.store(true, SeqCst);
    wait_until("the eventfd is readable", || is_readable(&engine));
    assert!(engine.poll().is_none() && is_readable(&engine));
    let Poll::Ready(Some(Ok(last))) = waves.try_next(Duration::ZERO) else { panic!("it has landed") };
    assert!(last.ids() == [0] && !is_readable(&engine));
    assert!(matches!(waves.try_next(Duration::ZERO), Poll::Ready(None)));
}

#[test]
fn cancelled_waves_end_with_an_error_and_hold_no_slot() {
    let model = Model::deepseek();
    let engine = model.engine(&config(Pipeline::fused(), 8));
    let all: Vec<u32> = (0..32).collect();
    let mut waves = engine.waves(&Acquire::new(0, &all).in_landing_order()).unwrap();
    drop(waves.next());
    waves.cancel();
    assert_eq!(waves.next().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(waves.next().is_none());
    model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, &all[24..])).unwrap());
}

#[test]
fn a_prefill_reads_the_next_layer_ahead_and_each_expert_once() {
    let model = Model::new(&DeepSeek { expert_layers: 6, ..DeepSeek::small() }.blueprint());
    let all: Vec<u32> = (0..32).collect();
    let mut hints_used = Vec::new();
    for borrows_pool in [false, true] {
        let engine = model.engine(&config_from_memory(6 << 20));
        for layer in 0..6 {
            let acquire = Acquire::new(layer, &all).priority(Priority::Prefill);
            for lease in engine.waves(&if borrows_pool { acquire.borrow_pool() } else { acquire }).unwrap() {
                model.assert_holds_experts(layer, &lease.unwrap());
            }
            if borrows_pool && layer < 5 {
                let read_ahead = 32 * u64::from(layer + 2);
                wait_until("the next layer is being read", || engine.stats().experts_read == read_ahead);
            }
        }
        let stats = engine.stats();
        assert_eq!((stats.experts_read, stats.expert_hints_wasted), (6 * 32, 0));
        hints_used.push(stats.expert_hints_used);
    }
    assert!(hints_used[0] < hints_used[1] && hints_used[1] == 5 * 32, "{hints_used:?}");
}

#[test]
fn threads_that_wait_for_slots_all_finish() {
    let model = Model::deepseek();
    for config in [config(Pipeline::inline(), 8), config(Pipeline::staged(), 8), config_from_memory(2 << 20)]
    {
        let engine = model.engine(&config);
        let decode = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..30 {
                let ids: Vec<u32> = (0..8).map(|_| random.u32(..32)).collect();
                let acquire = Acquire::new(0, &ids).wait_for_slots();
                model.assert_holds_experts(0, &engine.acquire(&acquire).unwrap());
                for lease in engine.waves(&acquire.in_landing_order()).unwrap() {
                    model.assert_holds_experts(0, &lease.unwrap());
                }
            }
        };
        std::thread::scope(|scope| {
            for seed in 0..6 {
                scope.spawn(move || decode(seed));
            }
        });
    }
}
