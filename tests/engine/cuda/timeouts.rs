//! Closing gives up on a GPU that does not answer, leaks what that is using, and says so.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, SubscriberExt};
use understage::unstable::open_with_device_timeout;
use understage::{Acquire, Dtype, Engine, ErrorKind, Gather, OpenOptions, Pipeline, Rows, Sequence};

use super::application::{Application, live_objects};
use super::{on_cuda, rerun_with_fake};
use crate::support::{Model, WAIT, config, wait_until};

const STUCK_RELEASE: &str =
    "a stream did not pass a lease's release within 20ms; the slots' memory is leaked";

static HAS_LOGGED_ERROR: AtomicBool = AtomicBool::new(false);
static HAS_STARTED_UPLOAD: AtomicBool = AtomicBool::new(false);

struct Watch;

impl<S: Subscriber> Layer<S> for Watch {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() == Level::ERROR {
            HAS_LOGGED_ERROR.store(true, SeqCst);
        }
    }

    fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
        if span.metadata().name() == "upload" {
            HAS_STARTED_UPLOAD.store(true, SeqCst);
        }
    }
}

/// The stream stands still until the engine has given up on it, so the length of the timeout decides nothing.
fn impatient_engine(model: &Model, pipeline: Pipeline) -> Engine {
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Watch)).unwrap();
    let config = model.adapt(&on_cuda(config(pipeline, 4)));
    open_with_device_timeout(&model.checkpoint, &config, OpenOptions::new(), Duration::from_millis(20))
        .unwrap()
}

/// Runs the calling test in a child process for each pipeline. In such a child it returns that pipeline.
fn rerun_for_each_pipeline() -> Option<Pipeline> {
    if ["inline", "fused", "staged"].iter().all(|name| rerun_with_fake(&[("PIPELINE", name)])) {
        return None;
    }
    match &*std::env::var("PIPELINE").unwrap() {
        "inline" => Some(Pipeline::inline()),
        "fused" => Some(Pipeline::fused()),
        _ => Some(Pipeline::staged()),
    }
}

fn shut_down_until_it_gives_up(engine: &Engine) {
    engine.shutdown();
    wait_until("the leak is logged", || HAS_LOGGED_ERROR.load(SeqCst));
}

/// Fails the test if closing hangs, or reports no leak.
fn close_with_leak(engine: Engine) -> String {
    let closer = std::thread::spawn(|| engine.close());
    wait_until("the engine has closed", || closer.is_finished());
    let leak = closer.join().unwrap().unwrap_err();
    assert_eq!(leak.kind(), ErrorKind::Device, "{leak}");
    leak.to_string()
}

#[test]
fn a_transfer_that_does_not_end_keeps_its_memory() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let engine = impatient_engine(&model, Pipeline::fused());
    let sequence = [Sequence::new(&[], &[5])];
    app.hold_stream(|| {
        let gather = Gather::new(&sequence, Dtype::Bf16).on_stream(app.stream());
        engine.gather_into(&gather, app.region(0)).unwrap();
        shut_down_until_it_gives_up(&engine);
    });
    let leak = engine.close().unwrap_err();
    assert_eq!(leak.kind(), ErrorKind::Device);
    assert_eq!(leak.to_string(), "2 transfers did not end within 20ms; their memory is leaked");
    // The transfers ran late, from memory that was still there.
    let expected = model.oracle.gather(&sequence[0], Dtype::Bf16).unwrap();
    assert!(app.read(0, expected.len()) == expected);
}

#[test]
fn a_stream_that_does_not_pass_a_release_keeps_the_slots() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let objects_before = live_objects();
    let engine = impatient_engine(&model, Pipeline::fused());
    let lease = engine.acquire(&Acquire::new(0, &[1])).unwrap();
    app.hold_stream(|| {
        lease.release_on(app.stream()).unwrap();
        // The lease-keeper has the release by the time that it answers this.
        engine.acquire(&Acquire::new(0, &[])).unwrap();
        shut_down_until_it_gives_up(&engine);
    });
    let leak = engine.close().unwrap_err();
    assert_eq!(leak.kind(), ErrorKind::Device);
    assert_eq!(leak.to_string(), STUCK_RELEASE);
    assert!(live_objects() > objects_before);
}

#[test]
fn a_blocking_call_returns_without_its_destination_when_its_transfer_is_leaked() {
    let Some(pipeline) = rerun_for_each_pipeline() else { return };
    let model = Model::deepseek();
    let app = Application::new();
    let engine = Arc::new(impatient_engine(&model, pipeline));
    let destination = engine.buffer(512).unwrap();
    let stream = app.stream();
    app.stall();
    let caller = std::thread::spawn({
        let engine = engine.clone();
        move || engine.rows_into(&Rows::new(0, &[3], Dtype::Bf16).on_stream(stream), destination)
    });
    wait_until("the upload has started", || HAS_STARTED_UPLOAD.load(SeqCst));
    engine.shutdown();
    wait_until("the blocking call returns", || caller.is_finished());
    let rejected = caller.join().unwrap().unwrap_err();
    let leak = "1 transfers did not end within 20ms; their memory is leaked";
    assert_eq!(rejected.error.kind(), ErrorKind::Device);
    assert_eq!(rejected.error.to_string(), leak);
    assert!(rejected.buffer.is_empty(), "the GPU may still write to the destination");
    assert_eq!(close_with_leak(Arc::into_inner(engine).unwrap()), leak);
}

#[test]
fn every_ticket_has_a_completion_after_transfers_are_leaked() {
    let Some(pipeline) = rerun_for_each_pipeline() else { return };
    let model = Model::deepseek();
    let app = Application::new();
    let engine = impatient_engine(&model, pipeline);
    // There are more of them than workspaces, so some never get as far as the GPU.
    let destinations: Vec<_> = (0..20).map(|_| engine.buffer(512).unwrap()).collect();
    let lease = engine.acquire(&Acquire::new(0, &[0, 1, 2, 3])).unwrap();
    HAS_STARTED_UPLOAD.store(false, SeqCst);
    app.stall();
    lease.release_on(app.stream()).unwrap();
    let mut tickets = vec![engine.submit_acquire(&Acquire::new(0, &[4, 5, 6, 7])).unwrap()];
    let rows = Rows::new(0, &[3], Dtype::Bf16).on_stream(app.stream());
    tickets.extend(destinations.into_iter().map(|buffer| engine.submit_rows(&rows, buffer).unwrap()));
    wait_until("an upload has started", || {
        assert!(engine.poll().is_none());
        HAS_STARTED_UPLOAD.load(SeqCst)
    });
    engine.shutdown();
    let mut kinds = Vec::new();
    for ticket in tickets {
        let completion = engine.wait_for(ticket, WAIT).expect("a ticket has a completion");
        let kind = completion.result.unwrap_err().kind();
        assert!(kind == ErrorKind::Stopped || completion.buffer.is_none());
        kinds.push(kind);
    }
    assert!(kinds.contains(&ErrorKind::Device) && kinds.contains(&ErrorKind::Stopped), "{kinds:?}");
    assert!(close_with_leak(engine).contains("transfers did not end within 20ms"));
}

#[test]
fn closing_reports_a_release_that_came_after_the_shutdown() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    // An inline pipeline has unwound by the time that `shutdown` returns.
    let engine = impatient_engine(&model, Pipeline::inline());
    let lease = engine.acquire(&Acquire::new(0, &[1])).unwrap();
    engine.shutdown();
    app.hold_stream(|| lease.release_on(app.stream()).unwrap());
    assert_eq!(close_with_leak(engine), STUCK_RELEASE);
}

#[test]
fn closing_gives_up_on_a_release_that_was_made_in_a_capture() {
    let Some(pipeline) = rerun_for_each_pipeline() else { return };
    let model = Model::deepseek();
    let app = Application::new();
    let engine = impatient_engine(&model, pipeline);
    let lease = engine.acquire_on(&Acquire::new(0, &[1]), &mut app.region(0), app.stream()).unwrap();
    app.stall();
    app.while_capturing(|| drop(lease));
    assert_eq!(close_with_leak(engine), STUCK_RELEASE);
}

#[test]
fn a_release_after_closing_gives_up_too() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let objects_before = live_objects();
    let engine = impatient_engine(&model, Pipeline::fused());
    let lease = engine.acquire(&Acquire::new(0, &[1])).unwrap();
    engine.close().unwrap();
    app.hold_stream(|| lease.release_on(app.stream()).unwrap());
    assert!(HAS_LOGGED_ERROR.load(SeqCst));
    assert!(live_objects() > objects_before);
}
