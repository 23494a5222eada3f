use std::collections::HashSet;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use understage::{
    Acquire, CancelToken, Dtype, Engine, ErrorKind, Gather, Pipeline, Priority, Sequence, Ticket,
};

use crate::experts::check_random_acquires;
use crate::rows::check_random_gather;
use crate::support::{Model, WAIT, config, deployments, distinct_tokens};

pub fn submit(engine: &Engine, gather: &Gather<'_>) -> Ticket {
    engine.submit_gather(gather, engine.buffer(engine.gather_len(gather).unwrap()).unwrap()).unwrap()
}

fn inline_with(queues: &str) -> Pipeline {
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
    let (engine, text) = (model.engine(&config), distinct_tokens(1000));
    let (prompt, step) = ([Sequence::new(&[], &text)], [Sequence::new(&text, &[7])]);
    let prefill = submit(&engine, &Gather::new(&prompt, Dtype::Raw));
    let demoted = submit(&engine, &Gather::new(&step, Dtype::Raw).priority(Priority::Prefill));
    let decode = submit(&engine, &Gather::new(&step, Dtype::Raw));
    assert_eq!([0, 1, 2].map(|_| engine.wait(WAIT).unwrap().ticket), [decode, prefill, demoted]);
}

#[test]
fn cancelling_stops_the_reads_and_returns_the_buffer() {
    let model = Model::qwen(false);
    let (engine, token, text) =
        (model.engine(&config(inline_with("reads = 1"), 1)), CancelToken::new(), distinct_tokens(9000));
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
        let (model, engine) = (&model, &model.engine(&config));
        std::thread::scope(|scope| {
            scope.spawn(|| check_random_acquires(model, engine, 5));
            for thread in 0..3 {
                scope.spawn(move || {
                    (0..6).for_each(|seed| check_random_gather(model, engine, 10 * thread + seed))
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
            let (tokens, mut out) = ([token], vec![0; 2560]);
            let step = Sequence::new(&[], &tokens);
            engine.gather(&Gather::new(&[step], Dtype::Raw), &mut out).unwrap();
            assert!(out == model.oracle.gather(&step, Dtype::Raw).unwrap());
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..25).for_each(gather)))));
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
    let model = Model::deepseek();
    let open_files = || {
        let links =
            std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(|fd| fd.path().read_link().ok());
        links.filter(|link| link.starts_with(model.folder.path().canonicalize().unwrap())).count()
    };
    let before = open_files();
    for config in deployments(24) {
        for micros in [0, 300, 3000] {
            close_while_busy(model.engine(&config), Duration::from_micros(micros));
        }
    }
    assert_eq!(open_files(), before);
}
