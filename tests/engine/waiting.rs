//! What a wait says when it has no completion, what an error says of its cause, and engines that are shared.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use understage::{Acquire, Checkpoint, Config, Dtype, ErrorKind, Pipeline, Rows, WaitError, Waves};

use crate::failing_reads::{failing, fetch_row};
use crate::interposed::{Interposed, with_pread};
use crate::process::assert_library_threads_at_most;
use crate::support::{Model, WAIT, config, deployments, rerun_in_child};

#[test]
fn a_wait_tells_a_timeout_from_a_ticket_that_is_gone() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::deepseek();
    for config in deployments(1) {
        let engine = model.engine(&with_pread(config));
        let held = Interposed::holding_reads();
        let ticket = engine.submit_rows(&Rows::new(0, &[0], Dtype::Raw), vec![0; 264].into()).unwrap();
        for timeout in [Duration::ZERO, Duration::from_millis(1)] {
            assert_eq!(engine.try_wait_for(ticket, timeout).unwrap_err(), WaitError::TimedOut);
        }
        drop(held);
        engine.try_wait_for(ticket, WAIT).unwrap().result.unwrap();
        for ticket in [ticket, 999.into()] {
            assert_eq!(engine.try_wait_for(ticket, Duration::MAX).unwrap_err(), WaitError::UnknownTicket);
        }
    }
}

#[test]
fn errors_carry_their_path_and_errno() {
    if rerun_in_child(|child| child) {
        return;
    }
    #[track_caller]
    fn check<T: std::fmt::Debug>(outcome: understage::Result<T>, path: &Path, errno: Option<i32>) {
        let error = outcome.unwrap_err();
        assert_eq!((error.path(), error.raw_os_error()), (Some(path), errno), "{error}");
    }
    let model = Model::deepseek();
    let file = |name: &str| model.folder.path().join(name);
    check(Checkpoint::open(file("missing")), &file("missing"), Some(libc::ENOENT));
    check(Config::load(file("missing")), &file("missing"), Some(libc::ENOENT));
    std::fs::write(file("wrong"), "no = 'setting'").unwrap();
    check(Checkpoint::open(file("wrong")), &file("wrong"), None);
    check(Config::load(file("wrong")), &file("wrong"), None);
    for (pipeline, errno) in [("wrong", None), ("missing", Some(libc::ENOENT))] {
        std::fs::write(file("config"), format!("pipeline = '{pipeline}'")).unwrap();
        check(Config::load(file("config")), &file(pipeline), errno);
    }

    let engine = model.engine(&with_pread(Config::default()));
    let _once = failing(1, libc::EIO);
    check(fetch_row(&model, &engine, 0), &model.path, Some(libc::EIO));
    assert_eq!(engine.rows(&Rows::new(9, &[], Dtype::Raw), &mut []).unwrap_err().path(), None);

    let qwen = Model::qwen(false);
    let shard = qwen.checkpoint.external_tensors().last().unwrap().path();
    std::fs::remove_file(shard).unwrap();
    check(Checkpoint::open(&qwen.path), shard, Some(libc::ENOENT));
}

#[test]
fn waves_can_own_their_engine() {
    let model = Model::deepseek();
    let ids: Vec<u32> = (0..32).collect();
    let engine = Arc::new(model.engine(&config(Pipeline::fused(), 8)));
    let waves: Waves<'static> = engine.waves_owned(&Acquire::new(1, &ids)).unwrap();
    let watched = Arc::downgrade(&engine);
    drop(engine);
    let mut served = Vec::new();
    for lease in waves {
        let lease = lease.unwrap();
        model.assert_holds_experts(1, &lease);
        served.extend_from_slice(lease.ids());
    }
    assert_eq!(served, ids);
    assert!(watched.upgrade().is_none());
}

#[test]
fn a_shared_engine_can_be_joined_by_any_thread() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::deepseek();
    for config in deployments(8) {
        let engine = Arc::new(model.engine(&config));
        let lease = engine.acquire(&Acquire::new(0, &[5])).unwrap();
        let ids: Vec<u32> = (0..32).collect();
        let mut waves = engine.waves_owned(&Acquire::new(1, &ids)).unwrap();
        let ticket = engine.submit_rows(&Rows::new(0, &[0], Dtype::Raw), vec![0; 264].into()).unwrap();
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| engine.join().unwrap());
            }
        });
        assert_library_threads_at_most(0);
        assert!(engine.try_wait_for(ticket, Duration::ZERO).unwrap().buffer.is_some());
        assert_eq!(waves.find_map(Result::err).unwrap().kind(), ErrorKind::Stopped);
        model.assert_holds_experts(0, &lease);
    }
}
