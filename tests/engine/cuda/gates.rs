//! Gates under a driver that does not wait, a GPU or an actor that does not answer, and a stopped process.

use std::process::Command;
use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use tracing::Subscriber;
use tracing::span::{Attributes, Id};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, SubscriberExt};
use understage::unstable::open_with_device_timeout;
use understage::{
    CancelToken, Dtype, Engine, ErrorKind, Gate, GateOptions, GateStep, OpenOptions, Pipeline, Sequence,
};

use super::application::{Application, Graph, live_objects, lose_captured_waits, pause_graphs};
use super::{on_cuda, rerun_with_fake};
use crate::support::{Model, WAIT, config, wait_until};

type Interruption = Box<dyn FnOnce() + Send>;

/// The deduper runs this before its next batch.
static INTERRUPTION: Mutex<Option<Interruption>> = Mutex::new(None);

struct Interrupter;

impl<S: Subscriber> Layer<S> for Interrupter {
    fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
        if span.metadata().name() == "dedupe" {
            let interruption = INTERRUPTION.lock().unwrap().take();
            if let Some(interruption) = interruption {
                interruption();
            }
        }
    }
}

fn interrupt_next_batch(interruption: impl FnOnce() + Send + 'static) {
    *INTERRUPTION.lock().unwrap() = Some(Box::new(interruption));
}

/// The batch goes on when the result is dropped.
fn hold_next_batch() -> Sender<()> {
    let (hold, released) = channel();
    interrupt_next_batch(move || {
        released.recv().unwrap_err();
    });
    hold
}

struct Rig {
    engine: Engine,
    app: Application,
    model: Model,
}

impl Rig {
    fn new() -> Self {
        Self::with_device_timeout(WAIT)
    }

    fn with_device_timeout(timeout: Duration) -> Self {
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Interrupter)).unwrap();
        let model = Model::deepseek();
        let app = Application::new();
        let config = model.adapt(&on_cuda(config(Pipeline::fused(), 4)));
        let engine = open_with_device_timeout(&model.checkpoint, &config, OpenOptions::new(), timeout);
        Self { engine: engine.unwrap(), app, model }
    }

    fn gate(&self) -> Gate {
        self.engine.gate(&options()).unwrap()
    }

    fn capture(&self, gate: &Gate) -> Graph {
        // SAFETY: the region is never freed, and dropping the gate waits for the stream.
        self.app.capture(|| unsafe { gate.record(self.app.stream(), &self.app.region(0), 1, None) }.unwrap())
    }

    fn rows(&self, token: u32) -> Vec<u8> {
        let both_tables = self.model.oracle.gather(&Sequence::new(&[], &[token]), Dtype::Bf16).unwrap();
        both_tables[..both_tables.len() / 2].to_vec()
    }

    /// Runs one step, and returns what its replay got.
    fn step(&self, gate: &Gate, graph: Graph, token: u32) -> Vec<u8> {
        gate.submit(self.app.stream(), &GateStep::new(&[Sequence::new(&[], &[token])])).unwrap();
        self.app.launch(graph);
        self.app.read(0, self.rows(token).len())
    }

    #[track_caller]
    fn assert_serves(&self, gate: &Gate, graph: Graph) {
        for token in 10..20 {
            let served = self.step(gate, graph, token);
            gate.check().unwrap();
            assert!(served == self.rows(token), "token {token} got other rows");
        }
    }
}

fn options() -> GateOptions<'static> {
    GateOptions::new(0, 1, Dtype::Bf16).timeout(WAIT)
}

fn is_nans(rows: &[u8]) -> bool {
    rows.as_chunks().0.iter().all(|&bits| half::bf16::from_le_bytes(bits).is_nan())
}

#[test]
fn a_failure_that_no_check_has_found_fails_the_next_submit_or_the_close() {
    if rerun_with_fake(&[]) {
        return;
    }
    let rig = Rig::new();
    let gate = rig.engine.gate(&options().fill_before_launch()).unwrap();
    let graph = rig.capture(&gate);
    let cancel = CancelToken::new();
    cancel.cancel();
    let sequence = [Sequence::new(&[], &[5])];
    let submit = |step: GateStep<'_>| gate.submit(rig.app.stream(), &step).map_err(|error| error.kind());
    let step = GateStep::new(&sequence);
    assert_eq!(submit(step.cancel_on(&cancel)), Ok(()));
    assert_eq!(submit(step), Err(ErrorKind::Cancelled));
    rig.assert_serves(&gate, graph);
    assert_eq!(submit(step.cancel_on(&cancel)), Ok(()));
    assert_eq!(gate.close().unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn the_probe_finds_a_captured_wait_that_does_not_wait() {
    if rerun_with_fake(&[("FAKE_CUDA_LOSE_CAPTURED_WAITS", "1")]) {
        return;
    }
    let rig = Rig::new();
    // A stream that is preempted at the wait looks like one that waits, so one probe may miss it.
    let gate = (0..50).map(|_| rig.gate()).find(|gate| !gate.waits_on_gpu()).expect("every gate would wait");
    rig.assert_serves(&gate, rig.capture(&gate));
}

#[test]
fn a_replay_that_does_not_wait_gets_nans_and_the_gate_falls_back() {
    if rerun_with_fake(&[]) {
        return;
    }
    let rig = Rig::new();
    let gate = rig.gate();
    rig.assert_serves(&gate, rig.capture(&gate));
    assert!(gate.waits_on_gpu());

    lose_captured_waits();
    let graph = rig.capture(&gate);
    let hold = hold_next_batch();
    let served = rig.step(&gate, graph, 5);
    drop(hold);
    let error = gate.check().expect_err("the check passed, though the replay did not wait");
    assert!(error.kind() == ErrorKind::Device && error.to_string().contains("without waiting"), "{error}");
    assert!(is_nans(&served) && !gate.waits_on_gpu());
    rig.assert_serves(&gate, graph);
}

#[test]
fn the_probe_leaves_a_capture_whole_and_survives_a_launch_that_blocks() {
    if rerun_with_fake(&[("FAKE_CUDA_SLOW_LAUNCH", "1")]) {
        return;
    }
    let rig = Rig::new();
    let mut gates = Vec::new();
    let graph = rig.app.capture(|| {
        gates.push(rig.gate());
        gates.push(std::thread::scope(|scope| scope.spawn(|| rig.gate()).join().unwrap()));
        // SAFETY: the region is never freed, and dropping the gate waits for the stream.
        unsafe { gates[0].record(rig.app.stream(), &rig.app.region(0), 1, None) }.unwrap();
    });
    assert!(gates.iter().all(Gate::waits_on_gpu));
    rig.assert_serves(&gates[0], graph);
}

#[test]
fn gates_are_made_and_dropped_on_several_threads_at_once() {
    if rerun_with_fake(&[]) {
        return;
    }
    let rig = Rig::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            // A drop waits for the whole context, which would invalidate another gate's probe.
            scope.spawn(|| (0..25).for_each(|_| assert!(rig.gate().waits_on_gpu())));
        }
    });
}

#[test]
fn a_probe_that_does_not_end_keeps_its_memory() {
    if rerun_with_fake(&[]) {
        return;
    }
    let rig = Rig::with_device_timeout(Duration::from_millis(20));
    let objects_before = live_objects();
    pause_graphs(true);
    let leak = rig.engine.gate(&options()).unwrap_err();
    assert_eq!(leak.kind(), ErrorKind::Device);
    assert_eq!(leak.to_string(), "a gate's trial graph did not end within 20ms; its memory is leaked");
    assert!(live_objects() > objects_before);

    // The graph runs late, on memory that is still there, and dropping this gate waits until it has.
    pause_graphs(false);
    drop(rig.engine.gate(&options().fill_before_launch()).unwrap());
    rig.engine.close().unwrap();
}

#[test]
fn a_step_that_times_out_frees_its_stream_and_its_submit() {
    if rerun_with_fake(&[]) {
        return;
    }
    let rig = Rig::new();
    let impatient = options().timeout(Duration::from_millis(20));
    for options in [impatient, impatient.fill_before_launch()] {
        let gate = rig.engine.gate(&options).unwrap();
        let graph = rig.capture(&gate);
        let hold = hold_next_batch();
        // The first step waits for its rows, and the second for the first one's workspace.
        for token in [5, 6] {
            assert!(is_nans(&rig.step(&gate, graph, token)));
            assert_eq!(gate.check().unwrap_err().to_string(), "a gate's rows did not arrive within 20ms");
        }
        drop(hold);
        wait_until("a step is served in time", || {
            let served = rig.step(&gate, graph, 7);
            let is_in_time = gate.check().is_ok();
            assert!(if is_in_time { served == rig.rows(7) } else { is_nans(&served) });
            is_in_time
        });
    }
    rig.engine.close().unwrap();
}

#[test]
fn time_in_which_the_process_is_stopped_is_no_timeout() {
    if rerun_with_fake(&[]) {
        return;
    }
    let rig = Rig::new();
    let gate = rig.engine.gate(&options().timeout(Duration::from_secs(3))).unwrap();
    let graph = rig.capture(&gate);
    interrupt_next_batch(|| {
        // The last sleep lets the gate's thread run before the actors do.
        let script = "kill -STOP $PPID; sleep 4; kill -CONT $PPID; sleep 0.1";
        assert!(Command::new("sh").args(["-c", script]).status().unwrap().success());
    });
    rig.assert_serves(&gate, graph);
    assert!(INTERRUPTION.lock().unwrap().is_none());
}
