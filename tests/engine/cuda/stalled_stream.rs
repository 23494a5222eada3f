//! One of the application's streams stands still, and only the requests that are on it wait.

use understage::{Acquire, Buffer, Dtype, Engine, Pipeline, Priority, Rows};

use super::application::Application;
use super::{on_cuda, rerun_with_fake};
use crate::support::{Model, WAIT, config};

fn complete_rows(engine: &Engine, rows: &Rows<'_>, destination: Buffer) -> Buffer {
    let ticket = engine.submit_rows(rows, destination).unwrap();
    let completion = engine.wait_for(ticket, WAIT).expect("rows wait for the stalled stream");
    completion.result.unwrap();
    completion.buffer.unwrap()
}

#[test]
fn other_work_overtakes_an_upload_that_waits_for_a_stream() {
    if ["nothing", "page-locking"].iter().all(|refused| rerun_with_fake(&[("FAKE_CUDA_REFUSE", refused)])) {
        return;
    }
    let model = Model::deepseek();
    let stalled = Application::new();
    let moving = Application::new();
    let expected = model.oracle.row(0, 3, Dtype::Bf16).unwrap();
    stalled.stall();
    for pipeline in [Pipeline::inline(), Pipeline::fused(), Pipeline::staged()] {
        let engine = model.engine(&on_cuda(config(pipeline, 4)));
        for (id, priority) in (0..).zip([Priority::Decode, Priority::Prefill]) {
            let rows = Rows::new(0, &[3], Dtype::Bf16).priority(priority);
            // It completes once its upload is enqueued.
            complete_rows(&engine, &rows.on_stream(stalled.stream()), stalled.region(0));

            let ticket = engine.submit_acquire(&Acquire::new(0, &[id]).priority(priority)).unwrap();
            let completion = engine.wait_for(ticket, WAIT).expect("an acquire waits for the stalled stream");
            model.assert_holds_experts(0, &completion.lease.unwrap());

            moving.overwrite_regions();
            moving.wait();
            complete_rows(&engine, &rows, moving.region(0));
            complete_rows(&engine, &rows.on_stream(moving.stream()), moving.region(1));
            assert!(moving.read(0, expected.len()) == expected);
            assert!(moving.read(1, expected.len()) == expected);
        }
        // Closing would wait for the stream.
        std::mem::forget(engine);
    }
}
