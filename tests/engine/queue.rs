use std::collections::HashSet;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use understage::{
    Acquire, Buffer, CancelToken, Device, Dtype, Engine, ErrorKind, Gather, Pipeline, Priority, Sequence,
    Ticket,
};

use crate::experts::check_random_acquires;
use crate::process::{assert_library_threads_at_most, descriptor_count, heap_bytes, mapped_bytes};
use crate::rows::check_random_gather;
use crate::support::{Model, WAIT, config, deployments, distinct_tokens, rerun_in_child, wait_until};

pub fn submit(engine: &Engine, gather: &Gather<'_>) -> Ticket {
    engine.submit_gather(gather, engine.buffer(engine.gather_len(gather).unwrap()).unwrap()).unwrap()
}

pub fn inline_with(queues: &str) -> Pipeline {
    Pipeline::from_toml(&format!("driver = \"caller\"\nqueues = {{ {queues} }}")).unwrap()
}

#[test]
fn a_full_queue_is_busy_until_a_completion_is_taken() {
    let model = Model::deepseek();
    let engine = model.engine(&config(inline_with("requests = 2, leases = 1"), 4));
    let step = [Sequence::new(&[], &[7])];
    let gather = Gather::new(&step, Dtype::Raw);
    let tickets = [submit(&engine, &gather), submit(&engine, &gather)];
    let rejected = engine.submit_gather(&gather, vec![1; 48 * 264].into()).unwrap_err();
    assert_eq!(rejected.error.kind(), ErrorKind::Busy);

    // A blocking call gets through, and takes nobody's completion.
    let lease = engine.acquire(&Acquire::new(0, &[1])).unwrap();
    assert_eq!(engine.acquire(&Acquire::new(0, &[1])).unwrap_err().kind(), ErrorKind::Busy);
    drop(lease);
    engine.acquire(&Acquire::new(0, &[1])).unwrap();

    engine.wait_for(tickets[1], WAIT).unwrap().result.unwrap();
    assert!(engine.wait_for(tickets[1], Duration::MAX).is_none());
    let third = engine.submit_gather(&gather, rejected.buffer).unwrap();
    let rest: HashSet<_> = (0..2).map(|_| engine.wait(WAIT).unwrap().ticket).collect();
    assert_eq!(rest, HashSet::from([tickets[0], third]));
    assert!(engine.poll().is_none() && engine.wait(Duration::from_millis(1)).is_none());
}

#[test]
fn decode_overtakes_prefill() {
    let model = Model::qwen(false);
    let mut config = config(inline_with("reads = 1, prefill_batches = 1"), 1);
    config.rows.batch_tokens = 64;
    let engine = model.engine(&config);
    let text = distinct_tokens(1000);
    let prompt = [Sequence::new(&[], &text)];
    let step = [Sequence::new(&text, &[7])];
    let prefill = submit(&engine, &Gather::new(&prompt, Dtype::Raw));
    let demoted = submit(&engine, &Gather::new(&step, Dtype::Raw).priority(Priority::Prefill));
    let decode = submit(&engine, &Gather::new(&step, Dtype::Raw));
    assert_eq!([0, 1, 2].map(|_| engine.wait(WAIT).unwrap().ticket), [decode, prefill, demoted]);
}

#[test]
fn cancelling_stops_the_reads_and_returns_the_buffer() {
    let model = Model::qwen(false);
    let engine = model.engine(&config(inline_with("reads = 1"), 1));
    let token = CancelToken::new();
    let text = distinct_tokens(9000);
    let ticket = submit(&engine, &Gather::new(&[Sequence::new(&[], &text)], Dtype::Raw).cancel_on(&token));
    let reads = engine.stats().reads;
    token.cancel();
    let completion = engine.wait_for(ticket, WAIT).unwrap();
    assert_eq!(completion.result.unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(completion.buffer.unwrap().len(), 9000 * 2560);
    assert_eq!(engine.stats().reads, reads);
    check_random_gather(&model, &engine, 1);
}

#[test]
fn the_eventfd_is_readable_while_a_completion_waits() {
    let model = Model::qwen(false);
    let engine = model.engine(&config(Pipeline::fused(), 1));
    let readable = |millis: u16| {
        poll(&mut [PollFd::new(engine.completion_fd().unwrap(), PollFlags::POLLIN)], millis).unwrap() == 1
    };
    assert!(!readable(0));
    for _ in 0..2 {
        let ticket = submit(&engine, &Gather::new(&[Sequence::new(&[], &[7])], Dtype::Bf16));
        assert!(readable(u16::MAX));
        assert_eq!(engine.poll().unwrap().ticket, ticket);
        assert!(!readable(0));
    }
    assert_eq!(
        model.engine(&config(Pipeline::inline(), 1)).completion_fd().unwrap_err().kind(),
        ErrorKind::Config
    );
}

#[test]
fn many_threads_share_an_engine() {
    let model = Model::deepseek();
    for config in deployments(24) {
        let model = &model;
        let engine = &model.engine(&config);
        std::thread::scope(|scope| {
            scope.spawn(|| check_random_acquires(model, engine, 5));
            for thread in 0..3 {
                scope.spawn(move || {
                    for seed in 0..6 {
                        check_random_gather(model, engine, 10 * thread + seed);
                    }
                });
            }
        });
    }
}

#[test]
fn inline_reads_outlive_the_thread_that_started_them() {
    let model = Model::qwen(false);
    let engine = model.engine(&config(Pipeline::inline(), 1));
    let text = distinct_tokens(20);
    let prompt = [Sequence::new(&[], &text)];
    let expected = model.oracle.gather(&prompt[0], Dtype::Raw).unwrap();
    for _ in 0..20 {
        let start = || submit(&engine, &Gather::new(&prompt, Dtype::Raw));
        let ticket = std::thread::scope(|scope| scope.spawn(start).join().unwrap());
        let completion = engine.wait_for(ticket, WAIT).unwrap();
        completion.result.unwrap();
        assert!(completion.buffer.unwrap().into_vec().unwrap() == expected);
    }
}

#[test]
fn blocking_calls_wait_for_room_in_the_smallest_queues() {
    let model = Model::qwen(false);
    let queues = "queues = { requests = 1, leases = 1, reads = 1, prefill_batches = 1, decode_batches = 1 }";
    let one_worker =
        r#"thread = [{ actors = ["hasher", "deduper", "reader", "decoder", "uploader", "lease-keeper"] }]"#;
    for driver in ["driver = \"caller\"", one_worker] {
        let engine = model.engine(&config(Pipeline::from_toml(&format!("{driver}\n{queues}")).unwrap(), 1));
        let gather = |token| {
            let tokens = [token];
            let mut out = vec![0; 2560];
            let step = Sequence::new(&[], &tokens);
            engine.gather(&Gather::new(&[step], Dtype::Raw), &mut out).unwrap();
            assert!(out == model.oracle.gather(&step, Dtype::Raw).unwrap());
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..25).for_each(gather));
            }
        });
    }
}

/// Closes with rows and experts at every stage.
pub fn close_while_busy(engine: Engine, pause: Duration) {
    let text = distinct_tokens(300);
    for layer in 0..2 {
        submit(&engine, &Gather::new(&[Sequence::new(&[], &text)], Dtype::Bf16));
        engine.submit_acquire(&Acquire::new(layer, &text[..20])).unwrap();
    }
    drop(engine.wait(pause));
    engine.close().unwrap();
}

#[test]
fn closing_with_work_in_flight_leaks_nothing() {
    // With several arenas, or a threshold that moves, the C library would map memory of its own accord.
    if rerun_in_child(|child| child.env("MALLOC_ARENA_MAX", "1").env("MALLOC_MMAP_THRESHOLD_", "131072")) {
        return;
    }
    let model = Model::deepseek();
    let mut configs = deployments(24);
    // However fast the disk is, this one still has most of its reads ahead of it.
    configs.push(config(inline_with("reads = 1"), 24));
    let close_each = |pause| {
        for config in &configs {
            close_while_busy(model.engine(config), pause);
        }
        assert_library_threads_at_most(0);
    };
    let descriptors = descriptor_count();
    // The first round fills what lasts as long as the process, such as the cache of thread stacks.
    close_each(Duration::from_millis(3));
    let heap = heap_bytes();
    let mapped = mapped_bytes();
    for micros in [0, 300, 3000] {
        close_each(Duration::from_micros(micros));
    }
    assert_eq!(descriptor_count(), descriptors);
    assert!(mapped_bytes() <= mapped, "the mappings grew from {mapped} to {} bytes", mapped_bytes());
    // This leaves room for the test harness, but not for 40 bytes from each engine.
    assert!(heap_bytes() <= heap + 1024, "the heap grew from {heap} to {} bytes", heap_bytes());
}

/// The destination is lent as raw memory, so that it can be watched after the engine has let go of it.
#[test]
fn nothing_is_written_after_a_completion_or_after_the_engine_is_dropped() {
    const UNTOUCHED: u8 = 0xEE;
    let model = Model::qwen(false);
    let text = distinct_tokens(2000);
    let prompt = [Sequence::new(&[], &text)];
    let mut destinations = Vec::new();
    for config in deployments(1) {
        for forgets_ticket in [false, true] {
            let engine = model.engine(&config);
            let token = CancelToken::new();
            let gather = Gather::new(&prompt, Dtype::Raw).cancel_on(&token);
            let mut memory = vec![0u8; engine.gather_len(&gather).unwrap()];
            // SAFETY: `memory` is not touched until the request has completed or its engine is gone.
            let lent =
                unsafe { Buffer::from_raw_parts(memory.as_mut_ptr() as usize, memory.len(), Device::Host) };
            let ticket = engine.submit_gather(&gather, lent).unwrap();
            let mut completion = None;
            wait_until("the request has started reading", || {
                completion = engine.poll();
                completion.is_some() || engine.stats().reads > 0
            });
            if forgets_ticket {
                drop((completion, engine));
                memory.fill(UNTOUCHED);
            } else {
                token.cancel();
                assert_eq!(completion.or_else(|| engine.wait(WAIT)).unwrap().ticket, ticket);
                memory.fill(UNTOUCHED);
                // Whatever was left of the request would go through the stages ahead of this one.
                let later = [Sequence::new(&[], &text[..100])];
                engine.gather(&Gather::new(&later, Dtype::Raw), &mut vec![0; 100 * 2560]).unwrap();
                assert!(engine.poll().is_none(), "the ticket completed twice");
            }
            destinations.push(memory);
        }
    }
    let untouched = vec![UNTOUCHED; destinations[0].len()];
    assert!(destinations.iter().all(|memory| *memory == untouched));
}
