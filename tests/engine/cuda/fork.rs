//! A forked child must not call the driver, whatever it does with what it has inherited.

use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use understage::{Acquire, Dtype, ErrorKind, Pipeline, Rows};

use super::application::Application;
use super::{on_cuda, rerun_with_fake};
use crate::support::{Model, config};

/// Gives a child its copy of `inherited`, and checks in the driver's log that the child destroys nothing.
fn in_child<T>(inherited: T, body: impl FnOnce(T)) -> T {
    let log = std::env::var("FAKE_CUDA_LOG").unwrap();
    std::fs::write(&log, "").unwrap();
    // SAFETY: the C library's allocator survives a fork, and the child leaves by `_exit`.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        // A call that waits for one of the parent's threads would never return.
        nix::unistd::alarm::set(60);
        let has_failed = catch_unwind(AssertUnwindSafe(|| body(inherited))).is_err();
        // SAFETY: ends the child without running what belongs to the parent.
        unsafe { libc::_exit(has_failed.into()) }
    };
    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
    assert_eq!(std::fs::read_to_string(log).unwrap(), "");
    inherited
}

#[test]
fn a_forked_child_leaves_the_driver_alone() {
    let log = tempfile::NamedTempFile::new().unwrap();
    if rerun_with_fake(&[("FAKE_CUDA_LOG", log.path().to_str().unwrap())]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let engine = model.engine(&on_cuda(config(Pipeline::fused(), 4)));
    let buffer = engine.buffer(512).unwrap();
    let lease = engine.acquire_on(&Acquire::new(0, &[1]), &mut app.region(0), app.stream()).unwrap();
    engine.submit_rows(&Rows::new(0, &[3], Dtype::Bf16).on_stream(app.stream()), app.region(1)).unwrap();
    let buffer = in_child(buffer, drop);

    let (engine, lease, buffer) = in_child((engine, lease, buffer), |(engine, lease, mut buffer)| {
        assert_eq!(buffer.read(0, &mut [0]).unwrap_err().kind(), ErrorKind::Stopped);
        let refusal = engine.acquire_on(&Acquire::new(0, &[2]), &mut buffer, app.stream()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Stopped);
        assert_eq!(lease.release_on(app.stream()).unwrap_err().kind(), ErrorKind::Stopped);
    });

    // Now these two are all that holds the slots, the streams and the context.
    engine.close().unwrap();
    let (lease, _buffer) = in_child((lease, buffer), drop);
    model.assert_holds_experts(0, &lease);
}
