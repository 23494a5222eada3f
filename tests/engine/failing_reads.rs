//! Reads that fail: for good, for a while, or because the thread that submitted them is gone.

use std::fs::File;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use understage::unstable::synth::Qwen;
use understage::{Acquire, Config, DirectIo, Dtype, Engine, ErrorKind, Gather, Pipeline, Rows, Sequence};

use crate::interposed::{Interposed, with_pread};
use crate::support::{Model, deployments, rerun_in_child};

/// Asks for one row, and checks it if it comes.
pub fn fetch_row(model: &Model, engine: &Engine, id: u64) -> understage::Result<()> {
    let expected = model.oracle.row(0, id, Dtype::Raw).unwrap();
    let mut row = vec![0; expected.len()];
    engine.rows(&Rows::new(0, &[id], Dtype::Raw), &mut row)?;
    assert_eq!(row, expected);
    Ok(())
}

/// Fails the next `count` reads.
pub fn failing(count: u32, errno: i32) -> Interposed {
    let reads = AtomicU32::new(0);
    Interposed::new(move |_| (reads.fetch_add(1, Relaxed) < count).then_some(errno))
}

#[test]
fn a_failed_read_is_not_cached() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::deepseek();
    let engine = model.engine(&with_pread(Config::default()));
    let _once = failing(1, libc::EIO);
    assert_eq!(fetch_row(&model, &engine, 7).unwrap_err().kind(), ErrorKind::Io);
    fetch_row(&model, &engine, 7).unwrap();
}

#[test]
fn a_failed_read_evicts_nothing_and_holds_no_slot() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::deepseek();
    // The middle of expert 16, in layer 1's last tensor.
    let tensor = model.checkpoint.external_tensors().last().unwrap().range();
    let bad_byte = tensor.start + (tensor.end - tensor.start) / 64 * 33;
    let _bad_sector = Interposed::new(move |read| {
        (read.offset..read.offset + read.len).contains(&bad_byte).then_some(libc::EIO)
    });
    for config in deployments(4) {
        let engine = model.engine(&with_pread(config));
        drop(engine.acquire(&Acquire::new(1, &[6, 7, 8, 9])).unwrap());
        for _ in 0..2 {
            let mut slots = [-1; 4];
            let failure = engine.acquire_into(&Acquire::new(1, &[1, 2, 16, 31]), &mut slots).unwrap_err();
            assert_eq!((failure.kind(), slots), (ErrorKind::Io, [0; 4]));
        }
        let misses = engine.stats().expert_misses;
        model.assert_holds_experts(1, &engine.acquire(&Acquire::new(1, &[6, 7, 8, 9])).unwrap());
        assert_eq!(engine.stats().expert_misses, misses);
        model.assert_holds_experts(1, &engine.acquire(&Acquire::new(1, &[3, 4, 5, 14])).unwrap());
    }
}

#[test]
fn a_read_that_may_work_later_is_retried_but_not_for_ever() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::deepseek();
    let engine = model.engine(&with_pread(Config::default()));
    for (id, errno) in [(0, libc::EAGAIN), (100, libc::EFAULT)] {
        let for_a_while = failing(5, errno);
        fetch_row(&model, &engine, id).unwrap();
        drop(for_a_while);
        let _for_ever = failing(u32::MAX, errno);
        assert_eq!(fetch_row(&model, &engine, id + 1).unwrap_err().kind(), ErrorKind::Io);
    }
}

#[test]
fn reads_outlive_the_thread_that_submitted_them() {
    let model = Model::new(&Qwen { table_bytes: Some(256 << 20), bf16: false, seed: 1 }.blueprint().unwrap());
    for direct in [DirectIo::Off, DirectIo::Auto] {
        let mut config = Config::default();
        config.pipeline = Pipeline::inline();
        config.io.direct = direct;
        let engine = Engine::open(&model.checkpoint, &config).unwrap();
        let was_direct = engine.info().direct_io;
        // Each thread drives everybody's reads until its own gather is done, and then exits.
        let gather = |first: u32| {
            let tokens: Vec<u32> = (first..first + 1 + first % 40).collect();
            let sequence = [Sequence::new(&[], &tokens)];
            let gather = Gather::new(&sequence, Dtype::Raw);
            let mut rows = vec![0; engine.gather_len(&gather).unwrap()];
            engine.gather(&gather, &mut rows).unwrap();
            (tokens, rows)
        };
        for round in 0..6 {
            for tensor in model.checkpoint.external_tensors() {
                let file = File::open(tensor.path()).unwrap();
                file.sync_all().unwrap();
                posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
            }
            let served = std::thread::scope(|scope| {
                let threads: Vec<_> =
                    (0..8).map(|at| scope.spawn(move || gather(round * 999 + at * 107))).collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
            });
            for (tokens, rows) in served {
                assert!(rows == model.oracle.gather(&Sequence::new(&[], &tokens), Dtype::Raw).unwrap());
            }
        }
        assert_eq!(engine.info().direct_io, was_direct);
    }
}
