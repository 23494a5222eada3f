//! Leases that are released on a stream which cannot be fenced, such as one that is being captured.

use std::time::Duration;

use understage::{Acquire, Buffer, Engine, ErrorKind, Lease, Pipeline};

use super::application::{Application, fail_call, live_objects};
use super::{on_cuda, rerun_with_fake};
use crate::embedding::{assert_library_threads_block_signals, assert_library_threads_come_to_rest};
use crate::process::library_threads;
use crate::support::{Model, config, wait_until};

/// Each of these fills a layer's slots.
const FIRST: [u32; 2] = [1, 2];
const SECOND: [u32; 2] = [11, 12];

fn open(model: &Model, pipeline: Pipeline) -> Engine {
    model.engine(&on_cuda(config(pipeline, FIRST.len())))
}

/// Enqueues a late copy of a leased plane to `to`, and returns the bytes that it must find. An upload that does
/// not wait for it overtakes it.
fn read_late(app: &Application, lease: &Lease, to: &Buffer) -> Vec<u8> {
    let plane = &lease.planes(lease.slots()[0]).unwrap()[0];
    let mut bytes = vec![0; plane.len()];
    plane.read(0, &mut bytes).unwrap();
    app.keep_busy(Duration::from_millis(300));
    app.copy(plane, to);
    bytes
}

#[test]
fn a_lease_that_is_dropped_in_a_capture_keeps_its_slots_for_earlier_work() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    for pipeline in [Pipeline::inline(), Pipeline::fused(), Pipeline::staged()] {
        let engine = open(&model, pipeline);
        let lease = engine.acquire_on(&Acquire::new(0, &FIRST), &mut app.region(0), app.stream()).unwrap();
        let expected = read_late(&app, &lease, &app.region(1));
        let successor = app.while_capturing(|| {
            drop(lease);
            engine.acquire(&Acquire::new(0, &SECOND)).unwrap()
        });
        assert!(app.read(1, expected.len()) == expected, "the work read another expert");
        model.assert_holds_experts(0, &successor);
    }
}

#[test]
fn the_stream_may_be_destroyed_after_a_release_in_its_capture() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let short_lived = Application::new();
    let engine = open(&model, Pipeline::fused());
    let lease = engine.acquire(&Acquire::new(0, &FIRST)).unwrap();
    let expected = read_late(&short_lived, &lease, &app.region(0));
    let refusal = short_lived.while_capturing(|| lease.release_on(short_lived.stream())).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Request);
    short_lived.destroy_stream();
    model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, &SECOND)).unwrap());
    assert!(app.read(0, expected.len()) == expected, "the work read another expert");
    assert_library_threads_come_to_rest();
}

#[test]
fn a_release_that_the_driver_fails_keeps_its_slots_for_earlier_work() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let engine = open(&model, Pipeline::fused());
    let lease = engine.acquire(&Acquire::new(0, &FIRST)).unwrap();
    let expected = read_late(&app, &lease, &app.region(0));
    fail_call("cuStreamIsCapturing", 1);
    assert_eq!(lease.release_on(app.stream()).unwrap_err().kind(), ErrorKind::Device);
    model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, &SECOND)).unwrap());
    assert!(app.read(0, expected.len()) == expected, "the work read another expert");
}

#[test]
fn closing_waits_for_work_from_before_a_capture_and_frees_everything() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let objects_before = live_objects();
    let engine = open(&model, Pipeline::fused());
    let lease = engine.acquire_on(&Acquire::new(0, &FIRST), &mut app.region(0), app.stream()).unwrap();
    let expected = read_late(&app, &lease, &app.region(1));
    app.while_capturing(|| {
        drop(lease);
        engine.close().unwrap();
    });
    assert!(app.read(1, expected.len()) == expected);
    // All that is new is the module of the application's kernel.
    assert_eq!(live_objects(), objects_before + 1);
}

#[test]
fn waiting_for_work_from_before_a_capture_takes_no_cpu_signal_or_lease() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let one_lease = r#"
        queues = { leases = 1 }
        thread = [{ actors = ["hasher", "deduper", "lease-keeper", "reader", "decoder", "uploader"] }]
    "#;
    let engine = open(&model, Pipeline::from_toml(one_lease).unwrap());
    let lease = engine.acquire_on(&Acquire::new(0, &FIRST), &mut app.region(0), app.stream()).unwrap();
    app.stall();
    app.while_capturing(|| {
        drop(lease);
        // The same experts need no upload, and neither do another layer's slots wait.
        model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, &FIRST)).unwrap());
        model.assert_holds_experts(1, &engine.acquire(&Acquire::new(1, &SECOND)).unwrap());
    });
    wait_until("the fence's thread runs", || {
        library_threads().iter().any(|thread| thread.name == "us-fence")
    });
    assert_library_threads_block_signals();
    assert_library_threads_come_to_rest();
    // Closing would wait for the stream.
    std::mem::forget(engine);
}

#[test]
fn the_engine_stops_if_it_needs_slots_that_nothing_can_fence() {
    if rerun_with_fake(&[("FAKE_CUDA_FAIL", "cuMemFree_v2:1")]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let engine = open(&model, Pipeline::fused());
    let lease = engine.acquire_on(&Acquire::new(0, &FIRST), &mut app.region(0), app.stream()).unwrap();
    app.while_capturing(|| drop(lease));
    let failure = engine.acquire(&Acquire::new(0, &SECOND)).unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Stopped);
    assert!(failure.to_string().contains("cuMemFree"), "{failure}");
    let leak = engine.close().unwrap_err();
    assert!(leak.to_string().ends_with("the slots' memory is leaked"), "{leak}");
}
