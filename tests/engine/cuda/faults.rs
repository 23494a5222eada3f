//! A driver that fails or refuses, and streams that do not move.

use std::collections::BTreeSet;
use std::path::Path;

use understage::{
    Acquire, Config, Dtype, Engine, Error, ErrorKind, Gate, GateOptions, GateStep, Gather, Pipeline, Sequence,
};

use super::application::{Application, current_context, end_fault, fail_call, live_objects};
use super::{on_cuda, rerun_with_fake};
use crate::embedding::{assert_library_threads_block_signals, assert_library_threads_come_to_rest};
use crate::pinned::pinned;
use crate::process::library_threads;
use crate::support::{Model, WAIT, config, wait_until};

/// These make two batches under the configuration from `small`.
const TOKENS: [u32; 3] = [7, 8, 9];
const IDS: [u32; 2] = [3, 1];

fn small(model: &Model, pipeline: Pipeline) -> Config {
    let mut config = model.adapt(&on_cuda(config(pipeline, 2)));
    config.rows.cache_mib = Some(0);
    config.rows.batch_tokens = 2;
    config.rows.decode_tokens = 2;
    config
}

fn rows(model: &Model, tokens: &[u32]) -> Vec<u8> {
    model.oracle.gather(&Sequence::new(&[], tokens), Dtype::Bf16).unwrap()
}

fn first_table(model: &Model, token: u32) -> Vec<u8> {
    let both = rows(model, &[token]);
    both[..both.len() / 2].to_vec()
}

/// Runs one step of a gate without a graph. It copies the token's rows to the given region.
fn step(app: &Application, gate: &Gate, token: u32, region: usize) -> understage::Result<()> {
    let submitted = gate.submit(app.stream(), &GateStep::new(&[Sequence::new(&[], &[token])]));
    // SAFETY: the region is never freed, and dropping the gate waits for the stream.
    submitted.and(unsafe { gate.record(app.stream(), &app.region(region), 1, None) })
}

/// What a run has reported: its errors, and what it says that the application's regions hold.
#[derive(Default)]
struct Claims {
    errors: Vec<Error>,
    regions: Vec<(usize, Vec<u8>)>,
    gates: Vec<(Gate, usize)>,
}

impl Claims {
    fn note<T>(&mut self, outcome: Result<T, impl Into<Error>>) -> Option<T> {
        outcome.map_err(|error| self.errors.push(error.into())).ok()
    }

    /// Takes every path once, and goes on after errors.
    fn exercise(&mut self, model: &Model, engine: &Engine, app: &Application) {
        let sequence = [Sequence::new(&[], &TOKENS)];
        let expected = rows(model, &TOKENS);
        let gather = Gather::new(&sequence, Dtype::Bf16);
        let own =
            engine.buffer(expected.len()).and_then(|buffer| engine.gather_into(&gather, buffer)?.into_vec());
        assert!(self.note(own).is_none_or(|served| served == expected));
        if self.note(engine.gather_into(&gather.on_stream(app.stream()), app.region(0))).is_some() {
            self.regions.push((0, expected));
        }
        for (region, ids) in [(1, IDS), (2, IDS.map(|id| id + 4))] {
            let acquired = engine.acquire_on(&Acquire::new(0, &ids), &mut app.region(region), app.stream());
            let Some(lease) = self.note(acquired) else { continue };
            self.regions.push((region, lease.slots().iter().flat_map(|slot| slot.to_le_bytes()).collect()));
            let expert = model.oracle.expert(&model.checkpoint.expert_banks()[0], ids[1]).unwrap();
            let plane = lease.planes(lease.slots()[1]).unwrap().last().unwrap();
            let mut served = vec![0; plane.len()];
            assert!(self.note(plane.read(0, &mut served)).is_none() || expert.ends_with(&served));
            self.note(lease.release_on(app.stream()));
        }
        let options = GateOptions::new(0, 1, Dtype::Bf16).timeout(WAIT);
        for (region, options) in [(3, options), (4, options.fill_before_launch())] {
            let Some(gate) = self.note(engine.gate(&options)) else { continue };
            if self.note(step(app, &gate, region as u32, region)).is_some() {
                self.gates.push((gate, region));
            }
        }
    }

    /// Waits for the stream, and drops the gates. Each gate that reports no error claims that its region
    /// holds its rows.
    fn settle_gates(&mut self, model: &Model, app: &Application) {
        for (gate, region) in std::mem::take(&mut self.gates) {
            app.wait();
            if self.note(gate.check()).is_some() {
                self.regions.push((region, first_table(model, region as u32)));
            }
        }
    }

    fn assert_hold(&self, app: &Application, context: &str) {
        for (region, expected) in &self.regions {
            assert!(app.read(*region, expected.len()) == *expected, "region {region}, {context}");
        }
    }
}

/// Checks in the driver's log that objects were destroyed in the order of `kinds`. Returns how many of
/// those kinds the log has.
fn assert_teardown_order(log: &Path, context: &str) -> usize {
    let kinds = ["event", "memory", "stream", "module", "context"];
    let text = std::fs::read_to_string(log).unwrap().replace("page-locked", "memory");
    let ranks: Vec<_> =
        text.lines().map(|line| kinds.iter().position(|kind| *kind == line).unwrap()).collect();
    assert!(ranks.is_sorted(), "{context}: {}", text.replace('\n', " "));
    BTreeSet::from_iter(ranks).len()
}

/// The calls in the library's table that can fail on their own.
fn fallible_calls() -> BTreeSet<String> {
    let table = include_str!("../../../src/device/cuda/driver.rs")
        .lines()
        .filter_map(|line| line.strip_prefix("    cu"));
    // `cuEventSynchronize` is called only after another call has failed.
    let infallible = ["GetErrorName", "CtxPush", "CtxPop", "ThreadExchange", "EventSynchronize"];
    let names = table.filter(|line| !infallible.iter().any(|name| line.starts_with(name)));
    names.map(|line| format!("cu{}", line.split('(').next().unwrap())).collect()
}

#[test]
fn each_call_may_fail_with_no_leak_hang_or_wrong_byte() {
    let log = tempfile::NamedTempFile::new().unwrap();
    if rerun_with_fake(&[("FAKE_CUDA_LOG", log.path().to_str().unwrap())]) {
        return;
    }
    let log = std::path::PathBuf::from(std::env::var_os("FAKE_CUDA_LOG").unwrap());
    let model = Model::deepseek();
    let app = Application::new();
    let config = small(&model, Pipeline::fused());
    let before = live_objects();
    let current = current_context();
    // Counting each name's calls apart keeps the polling, which varies, from moving the others' numbers.
    for call in fallible_calls() {
        for n in 1.. {
            app.overwrite_regions();
            std::fs::write(&log, "").unwrap();
            let mut claims = Claims::default();
            let context = format!("call {n} of {call}");
            fail_call(&call, n);
            if let Some(engine) = claims.note(Engine::open(&model.checkpoint, &config)) {
                claims.exercise(&model, &engine, &app);
                claims.settle_gates(&model, &app);
                engine.close().unwrap();
            } else {
                assert_teardown_order(&log, &context);
            }
            let has_failed = end_fault();
            claims.assert_hold(&app, &context);
            assert_eq!((live_objects(), current_context()), (before, current), "{context}");
            if !has_failed {
                assert!(n > 1, "{call} is never called");
                assert!(claims.errors.is_empty() && claims.regions.len() == 5, "{:?}", claims.errors);
                break;
            }
            // A fault after a request has completed can only stop the engine, and then every call says why.
            let named = |error: &Error| {
                matches!(error.kind(), ErrorKind::Device | ErrorKind::Stopped)
                    && error.to_string().contains(&call)
            };
            assert!(claims.errors.iter().all(named), "{context}: {:?}", claims.errors);
        }
    }
}

#[test]
fn closing_with_work_on_the_applications_stream_keeps_the_order() {
    let log = tempfile::NamedTempFile::new().unwrap();
    if rerun_with_fake(&[("FAKE_CUDA_LOG", log.path().to_str().unwrap())]) {
        return;
    }
    let log = std::path::PathBuf::from(std::env::var_os("FAKE_CUDA_LOG").unwrap());
    let model = Model::deepseek();
    let app = Application::new();
    for pipeline in [Pipeline::inline(), Pipeline::fused(), Pipeline::staged()] {
        let engine = model.engine(&small(&model, pipeline));
        let sequence = [Sequence::new(&[], &TOKENS)];
        let gather = Gather::new(&sequence, Dtype::Bf16).on_stream(app.stream());
        drop(engine.acquire_on(&Acquire::new(0, &IDS), &mut app.region(1), app.stream()).unwrap());
        engine.gather_into(&gather, app.region(0)).unwrap();
        engine.submit_gather(&gather, app.region(2)).unwrap();
        std::fs::write(&log, "").unwrap();
        let name = engine.info().pipeline.clone();
        engine.close().unwrap();
        assert_eq!(assert_teardown_order(&log, &name), 5);
        let expected = rows(&model, &TOKENS);
        assert!(app.read(0, expected.len()) == expected);
    }
}

#[test]
fn what_the_driver_refuses_has_a_fallback() {
    if ["page-locking", "events", "stream-memory"]
        .iter()
        .all(|refused| rerun_with_fake(&[("FAKE_CUDA_REFUSE", refused)]))
    {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let refused = std::env::var("FAKE_CUDA_REFUSE").unwrap();
    let before = live_objects();
    let config = small(&model, Pipeline::fused());
    let engine = model.engine(&config);
    let mut claims = Claims::default();
    let warnings: Vec<_> =
        engine.info().warnings.into_iter().filter(|warning| warning.contains("CUDA")).collect();
    let causes: &[_] = match &*refused {
        "page-locking" => &["cuMemHostRegister"],
        "events" => &["cuEventCreate"],
        _ => &[],
    };
    assert_eq!(warnings.len(), causes.len(), "{warnings:?}");
    for (warning, cause) in warnings.iter().zip(causes) {
        assert!(warning.contains(cause) && warning.ends_with("uploading synchronously instead"), "{warning}");
    }

    claims.exercise(&model, &engine, &app);
    assert!(claims.gates.iter().all(|(gate, _)| !gate.waits_on_gpu()));
    claims.settle_gates(&model, &app);
    claims.assert_hold(&app, &refused);
    // Graphs and the kernel that gathers from a pinned table can read only registered memory.
    if refused == "page-locking" {
        claims.note(Engine::open(&model.checkpoint, &pinned(config)));
    }
    assert!(
        claims.errors.iter().all(|error| error.to_string().contains("cannot register")),
        "{:?}",
        claims.errors
    );
    assert_eq!(
        (claims.regions.len(), claims.errors.len()),
        if refused == "page-locking" { (3, 3) } else { (5, 0) }
    );
    engine.close().unwrap();
    assert_eq!(live_objects(), before);
}

#[test]
fn a_thread_with_no_context_is_left_with_none() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let mut claims = Claims::default();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let engine = model.engine(&small(&model, Pipeline::fused()));
            claims.exercise(&model, &engine, &app);
            drop((std::mem::take(&mut claims.gates), engine));
            assert_eq!(current_context(), 0);
        });
    });
    assert!(claims.errors.is_empty(), "{:?}", claims.errors);
    claims.assert_hold(&app, "from another thread");
}

#[test]
fn an_idle_engine_stops_polling_the_gpu_and_its_gate_blocks_signals() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let engines =
        [Pipeline::fused(), Pipeline::staged()].map(|pipeline| model.engine(&small(&model, pipeline)));
    let mut claims = Claims::default();
    for engine in &engines {
        claims.exercise(&model, engine, &app);
    }
    wait_until("a gate's thread runs", || library_threads().iter().any(|thread| thread.name == "us-gate"));
    assert_library_threads_block_signals();
    // This also drops the gates, whose threads wake 20 times a second.
    claims.settle_gates(&model, &app);
    assert!(claims.errors.is_empty(), "{:?}", claims.errors);
    assert_library_threads_come_to_rest();
}

#[test]
fn a_lease_and_a_buffer_keep_their_memory_and_the_context_alive() {
    if rerun_with_fake(&[]) {
        return;
    }
    // Nothing else holds the context, so the fake driver would abort if it went with the engine.
    let model = Model::deepseek();
    let engine = model.engine(&small(&model, Pipeline::fused()));
    let expected = rows(&model, &TOKENS);
    let sequence = [Sequence::new(&[], &TOKENS)];
    let buffer = engine.buffer(expected.len()).unwrap();
    let buffer = engine.gather_into(&Gather::new(&sequence, Dtype::Bf16), buffer).unwrap();
    let lease = engine.acquire(&Acquire::new(0, &IDS)).unwrap();
    engine.close().unwrap();

    model.assert_holds_experts(0, &lease);
    drop(lease);
    assert!(live_objects() > 0);
    assert!(buffer.into_vec().unwrap() == expected);
    assert_eq!(live_objects(), 0);
}

#[test]
fn nothing_waits_for_a_stream_that_is_held() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let engine = model.engine(&small(&model, Pipeline::fused()));
    let gate = engine.gate(&GateOptions::new(0, 1, Dtype::Bf16).timeout(WAIT)).unwrap();
    let sequence = [Sequence::new(&[], &[5])];
    let lease = engine.acquire(&Acquire::new(0, &IDS)).unwrap();
    let mut steps = 0;
    app.hold_stream(|| {
        engine
            .gather_into(&Gather::new(&sequence, Dtype::Bf16).on_stream(app.stream()), app.region(0))
            .unwrap();
        lease.release_on(app.stream()).unwrap();
        let refusal = loop {
            match gate.submit(app.stream(), &GateStep::new(&[Sequence::new(&[], &[steps + 1])])) {
                Ok(()) => steps += 1,
                Err(refusal) => break refusal,
            }
        };
        assert!(refusal.kind() == ErrorKind::Busy && (64..=65).contains(&steps), "{steps} steps: {refusal}");
    });
    // SAFETY: the region is never freed, and dropping the gate waits for the stream.
    unsafe { gate.record(app.stream(), &app.region(1), 1, None) }.unwrap();
    let regions = vec![(0, rows(&model, &[5])), (1, first_table(&model, steps))];
    Claims { regions, ..Claims::default() }.assert_hold(&app, "once the stream has moved on");
    gate.check().unwrap();
}

#[test]
fn a_gate_refuses_what_it_cannot_serve() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::new();
    let refusal = |config: &Config, table, tokens| {
        model.engine(config).gate(&GateOptions::new(table, tokens, Dtype::Bf16)).unwrap_err().to_string()
    };
    let config = small(&model, Pipeline::fused());
    assert!(refusal(&Config::default(), 0, 1).contains("needs an engine on a GPU"));
    assert!(refusal(&small(&model, Pipeline::inline()), 0, 1).contains("no graph gate"));
    assert!(refusal(&config, 2, 1).contains("there is no table 2"));
    assert!(refusal(&config, 0, 0).contains("expected 1 to 2048"));

    let engine = model.engine(&config);
    let gate = engine.gate(&GateOptions::new(1, 16, Dtype::F32).heads(&[5, 2]).timeout(WAIT)).unwrap();
    // SAFETY: the destinations are refused, or never freed.
    let record = |to: &_, tokens, stride| unsafe { gate.record(app.stream(), to, tokens, stride) };
    for (outcome, expected) in [
        (record(&app.region(0), 17, None), "expected 1 to 16"),
        (record(&app.region(0), 16, Some(1 << 20)), "the destination has"),
        (record(&app.region(0), 2, Some(2050)), "the stride is 2050"),
        (record(&vec![0; 4096].into(), 1, None), "not on the host"),
    ] {
        assert!(outcome.unwrap_err().to_string().contains(expected), "{expected}");
    }
    step(&app, &gate, 11, 0).unwrap();
    let ids = model.checkpoint.tables()[1].row_ids(&Sequence::new(&[], &[11])).unwrap();
    let expected = [5, 2].map(|head| model.oracle.row(1, ids[head], Dtype::F32).unwrap()).concat();
    assert!(app.read(0, expected.len()) == expected);
}
