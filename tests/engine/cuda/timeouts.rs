//! Closing gives up on a GPU that does not answer, leaks what that is using, and says so.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, SubscriberExt};
use understage::unstable::open_with_device_timeout;
use understage::{Acquire, Dtype, Engine, ErrorKind, Gather, OpenOptions, Pipeline, Sequence};

use super::application::{Application, live_objects};
use super::{on_cuda, rerun_with_fake};
use crate::support::{Model, config, wait_until};

static HAS_LOGGED_ERROR: AtomicBool = AtomicBool::new(false);

struct ErrorWatch;

impl<S: Subscriber> Layer<S> for ErrorWatch {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() == Level::ERROR {
            HAS_LOGGED_ERROR.store(true, SeqCst);
        }
    }
}

/// The stream is held until the engine has given up on it, so the length of the timeout decides nothing.
fn impatient_engine(model: &Model) -> Engine {
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(ErrorWatch)).unwrap();
    let config = model.adapt(&on_cuda(config(Pipeline::fused(), 4)));
    open_with_device_timeout(&model.checkpoint, &config, OpenOptions::new(), Duration::from_millis(20))
        .unwrap()
}

fn shut_down_until_it_gives_up(engine: &Engine) {
    engine.shutdown();
    wait_until("the leak is logged", || HAS_LOGGED_ERROR.load(SeqCst));
}

#[test]
fn a_transfer_that_does_not_end_keeps_its_memory() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let engine = impatient_engine(&model);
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
    let engine = impatient_engine(&model);
    let lease = engine.acquire(&Acquire::new(0, &[1])).unwrap();
    app.hold_stream(|| {
        lease.release_on(app.stream()).unwrap();
        // The lease-keeper has the release by the time that it answers this.
        engine.acquire(&Acquire::new(0, &[])).unwrap();
        shut_down_until_it_gives_up(&engine);
    });
    let leak = engine.close().unwrap_err();
    assert_eq!(leak.kind(), ErrorKind::Device);
    assert_eq!(
        leak.to_string(),
        "a stream did not pass a lease's release within 20ms; the slots' memory is leaked"
    );
    assert!(live_objects() > objects_before);
}
