//! The figures that have targets on an H100 or H200.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Timing;
use super::experts::check_lease;
use super::rig::{Model, Rig, compare};
use crate::device::DoorbellState;
use crate::sys::thread::spin_until;
use crate::{
    Acquire, Config, Device, Dtype, Engine, Error, Gate, GateOptions, GateStep, Gather, OpenOptions,
    Pipeline, RawBank, RawCheckpoint, RawPlane, Sequence,
};

const PLANE_BYTES: usize = 1 << 20;
/// Sampling stops early on a machine this slow.
const MAX_TIME: Duration = Duration::from_secs(3);

pub(super) fn measure(rig: &Rig, timings: &mut Vec<Timing>) -> Result<String> {
    let mut note = |name, unit, value: Option<f64>, target: f64| {
        let target = rig.app.as_ref().map(|_| target);
        let met = value
            .zip(target)
            .map(|(value, target)| if unit == "us" { value <= target } else { value >= target });
        timings.push(Timing { name, unit, value, target, met });
    };
    let mut disk = rig.config();
    let mut cached = rig.config();
    disk.rows.cache_mib = Some(0);
    cached.rows.cache_mib = Some(64);
    cached.rows.batch_tokens = Config::default().rows.batch_tokens;
    let pinned = Config { pipeline: Pipeline::inline(), ..rig.pinned_config() };

    if rig.app.is_some() {
        note("flag to decoded rows", "us", gate_step(rig, &disk, Interval::FromFlag)?, 20.0);
        note(
            "pinned-table token, by a gate",
            "us",
            gate_step(rig, &rig.pinned_config(), Interval::FromSubmit)?,
            25.0,
        );
    }
    note("pinned-table token, by a gather", "us", gather(rig, &pinned, 1, rig.rounds(1000))?, 25.0);
    note("2,048 cached tokens", "us", gather(rig, &cached, 2048, rig.rounds(30))?, 1000.0);
    if rig.app.is_some() {
        note("experts, device over host rate", "ratio", Some(expert_ratio(rig)?), 0.9);
    }
    Ok("what was timed equals the oracle's too".into())
}

/// The median of the samples, in microseconds. One extra sample comes first, as a warm-up.
fn median(samples: usize, mut sample: impl FnMut() -> Result<Option<Duration>>) -> Result<Option<f64>> {
    sample()?;
    let started = Instant::now();
    let mut times = Vec::new();
    for _ in 0..samples {
        if started.elapsed() >= MAX_TIME {
            break;
        }
        times.extend(sample()?);
    }
    times.sort_unstable();
    Ok(times.get(times.len() / 2).map(|time| time.as_secs_f64() * 1e6))
}

/// Which part of a gate's step is timed.
#[derive(Clone, Copy, PartialEq)]
enum Interval {
    /// From the raising of the flag until the CPU sees that the kernel has ended.
    FromFlag,
    /// From the submit until a wait for the stream returns.
    FromSubmit,
}

fn gate_step(rig: &Rig, config: &Config, interval: Interval) -> Result<Option<f64>> {
    let app = rig.app()?;
    let model = &rig.qwen;
    let stream = app.stream()?;
    let out = app.memory(model.line_bytes())?;
    let engine = rig.open(model, config)?;
    let gate = engine.gate(&GateOptions::new(0, 1, Dtype::Bf16))?;
    if interval == Interval::FromFlag && !gate.waits_on_gpu() {
        return Ok(None);
    }
    let graph = stream.capture(|| stream.record(&gate, out.all(), 1, None))?;
    let mut token = Vec::new();
    let time = median(rig.rounds(1000), || {
        token = rig.tokens(model, 1);
        if interval == Interval::FromFlag {
            // The launch is then in the queue, and this thread is watching, before the read begins.
            stream.stall(Duration::from_micros(200))?;
        }
        let started = Instant::now();
        gate.submit(stream.raw(), &GateStep::new(&[Sequence::new(&[], &token)]))?;
        stream.replay(&graph)?;
        let watched = (interval == Interval::FromFlag).then(|| time_replay(&gate));
        stream.synchronize()?;
        Ok(watched.unwrap_or(Some(started.elapsed())))
    })?;
    gate.check()?;
    compare(&stream.read(out.all())?, &model.rows(&[], &token)?, "a timed replay")?;
    Ok(time)
}

/// Times a gather of `count` tokens, from the submit until the rows are in place. A single token is drawn
/// anew for each sample. A longer request stays the same, so that it is served from the cache.
fn gather(rig: &Rig, config: &Config, count: usize, samples: usize) -> Result<Option<f64>> {
    let model = &rig.qwen;
    let len = count * rig.qwen.line_bytes();
    let draw = || (0..count).map(|_| rig.below(model.vocab_size() as usize) as u32).collect::<Vec<_>>();
    let on_gpu =
        rig.app.as_ref().map(|app| anyhow::Ok((app, app.stream()?, app.memory(len)?))).transpose()?;
    let engine = rig.open(model, config)?;
    let mut tokens = draw();
    let mut on_host = vec![0; len];
    let time = median(samples, || {
        if count == 1 {
            tokens = draw();
        }
        let sequence = [Sequence::new(&[], &tokens)];
        let started = Instant::now();
        let gather = Gather::new(&sequence, Dtype::Bf16);
        match &on_gpu {
            Some((app, stream, out)) => {
                engine
                    .gather_into(&gather.on_stream(stream.raw()), app.lend(out.all()))
                    .map_err(Error::from)?;
                stream.synchronize()?;
            }
            None => engine.gather(&gather, &mut on_host)?,
        }
        Ok(Some(started.elapsed()))
    })?;
    let served = on_gpu.as_ref().map_or(Ok(on_host), |(_, stream, out)| stream.read(out.all()))?;
    compare(&served, &model.rows(&[], &tokens)?, "a timed gather")?;
    Ok(time)
}

/// The rate of loading experts to the GPU, divided by that of loading them to host memory. Every expert is
/// a miss. The two engines take turns, because a disk's speed drifts.
fn expert_ratio(rig: &Rig) -> Result<f64> {
    let experts = 8 * rig.rounds(6).max(2);
    let slots = 8;
    let path = rig.write_file("experts", (0..3 * experts).map(|_| rig.bytes(PLANE_BYTES)))?;
    let planes = ["gate", "up", "down"].into_iter().enumerate().map(|(index, name)| {
        RawPlane::new(name, PLANE_BYTES).extent(&path, (index * experts * PLANE_BYTES) as u64, experts as u32)
    });
    let bank = planes.fold(RawBank::new(0).top_k(slots as u32), RawBank::plane);
    let model = Model::new(RawCheckpoint::new().bank(bank).open()?)?;
    let config = rig.expert_config(slots);
    let on_device = rig.open(&model, &config)?;
    let on_host = rig.open_with(&model, &Config { device: Device::Host, ..config }, OpenOptions::new())?;
    let ids: Vec<u32> = (0..experts as u32).collect();
    let seconds = |engine: &Engine| {
        let started = Instant::now();
        ids.chunks(slots).try_for_each(|ids| engine.acquire(&Acquire::new(0, ids)).map(drop))?;
        anyhow::Ok(started.elapsed().as_secs_f64())
    };
    // The first pass touches the host's slots and staging for the first time.
    seconds(&on_host)?;
    seconds(&on_device)?;
    let ratio = |_| Ok(seconds(&on_host)? / seconds(&on_device)?);
    let mut ratios = (0..rig.rounds(5)).map(ratio).collect::<Result<Vec<_>>>()?;
    ratios.sort_by(f64::total_cmp);
    let last = on_device.acquire(&Acquire::new(0, &ids[experts - slots..]))?;
    check_lease(&model, &model.checkpoint.expert_banks()[0], &last)?;
    Ok(ratios[ratios.len() / 2])
}

/// Times the next replay, from the raising of its flag until its rows are decoded. It returns `None` if the
/// stream was not waiting by then, or if this thread missed the flag.
fn time_replay(gate: &Gate) -> Option<Duration> {
    const TIMEOUT: Duration = Duration::from_millis(20);
    let doorbell = &gate.state.doorbell;
    let was_replay_waiting = spin_until(TIMEOUT, || match doorbell.poll() {
        DoorbellState::Raised { is_replay_waiting } => Some(is_replay_waiting),
        _ => None,
    })?;
    let raised = Instant::now();
    let took = spin_until(TIMEOUT, || (doorbell.poll() == DoorbellState::Idle).then(|| raised.elapsed()))?;
    was_replay_waiting.then_some(took)
}
