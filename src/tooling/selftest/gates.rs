//! The checks of the graph gate.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::replays::Step::{BadLateToken, Late, Normal, NotLaunched, NotSubmitted};
use super::replays::{DecodeLoop, MAX_STEPS};
use super::rig::{FAILED, Rig, UNWRITTEN, compare, expect};
use crate::{Config, Dtype, ErrorKind, GateOptions, GateStep, Pipeline, Sequence};

const STALL: Duration = Duration::from_millis(20);

pub(super) fn replays(rig: &Rig) -> Result<String> {
    let engine = rig.open(&rig.qwen, &rig.config())?;
    let mut decode = DecodeLoop::new(rig, &engine, |options| options)?;
    if !decode.gate.waits_on_gpu() {
        rig.warn("streams cannot wait for a gate here, so rows are filled before each launch");
    }
    decode.run_many(rig.rounds(10_000))
}

pub(super) fn pinned(rig: &Rig) -> Result<String> {
    let engine = rig.open(&rig.qwen, &Config { pipeline: Pipeline::staged(), ..rig.pinned_config() })?;
    DecodeLoop::new(rig, &engine, |options| options)?.run_many(rig.rounds(1500))
}

pub(super) fn fill_before_launch(rig: &Rig) -> Result<String> {
    let engine = rig.open(&rig.qwen, &rig.config())?;
    let mut decode = DecodeLoop::new(rig, &engine, GateOptions::fill_before_launch)?;
    ensure!(
        !decode.gate.waits_on_gpu(),
        "the gate makes its stream wait, expected it to fill before the launch"
    );
    decode.run(&[NotSubmitted, Normal])?;
    decode.run(&[Normal, NotSubmitted, Normal])?;
    decode.run_many(rig.rounds(1500))
}

/// The tokens reach the CPU long after their submits have returned.
pub(super) fn late_tokens(rig: &Rig) -> Result<String> {
    let engine = rig.open(&rig.qwen, &rig.config())?;
    let mut decode = DecodeLoop::new(rig, &engine, |options| options)?;
    for steps in [&[Late][..], &[Late; 12], &[Late, Normal, BadLateToken, Late]] {
        decode.launch(steps, STALL)?;
        decode.finish()?;
    }
    Ok("tokens copied back behind a slow kernel, one of them bad".into())
}

pub(super) fn run_ahead(rig: &Rig) -> Result<String> {
    let engine = rig.open(&rig.qwen, &rig.config())?;
    let mut decode = DecodeLoop::new(rig, &engine, |options| options)?;
    let gapped = [Normal, NotLaunched, NotLaunched, Late, NotLaunched, Normal].repeat(MAX_STEPS / 6);
    for steps in [&[Normal; MAX_STEPS][..], &gapped] {
        decode.launch(steps, 5 * STALL)?;
        decode.finish()?;
    }
    Ok(format!("{MAX_STEPS} steps behind a slow kernel, and again with half their launches left out"))
}

/// A replay with no submit must neither hang nor find the last step's flag and rows.
pub(super) fn watchdog(rig: &Rig) -> Result<String> {
    let engine = rig.open(&rig.qwen, &rig.config())?;
    let mut decode = DecodeLoop::new(rig, &engine, |options| options)?;
    for steps in
        [&[NotSubmitted][..], &[Normal, NotSubmitted], &[Normal], &[NotSubmitted, NotSubmitted, Normal]]
    {
        decode.run(steps)?;
    }
    Ok("4 replays with no submit got NaNs and an error".into())
}

pub(super) fn timeout(rig: &Rig) -> Result<String> {
    let engine = rig.open(&rig.qwen, &rig.config())?;
    let mut decode = DecodeLoop::new(rig, &engine, |options| options.timeout(Duration::ZERO))?;
    let mut timeouts = 0;
    // A step's rows may arrive before its timeout is noticed, but hardly in all 30 steps.
    for _ in 0..30 {
        decode.launch(&[Normal], Duration::ZERO)?;
        let failures = decode.compare(true)?;
        expect(decode.check(), (failures > 0).then_some(ErrorKind::Io), "the gate's check")?;
        timeouts += failures;
    }
    ensure!(timeouts > 0, "no step timed out, expected most to");
    Ok(format!("{timeouts} of 30 steps with no time for their rows got NaNs and an error"))
}

pub(super) fn shutdown(rig: &Rig) -> Result<String> {
    for (steps, stall) in
        [(&[Normal; 8][..], STALL), (&[Normal; 24], Duration::ZERO), (&[NotSubmitted], Duration::ZERO)]
    {
        let engine = rig.open(&rig.qwen, &rig.config())?;
        let mut decode = DecodeLoop::new(rig, &engine, |options| options)?;
        decode.launch(steps, stall)?;
        engine.close()?;
        let stopped = (decode.compare(true)? > 0).then_some(ErrorKind::Stopped);
        let expected = if steps == [NotSubmitted] { Some(ErrorKind::Request) } else { stopped };
        expect(decode.check(), expected, "the gate's check after the close")?;

        decode.launch(&[Normal], Duration::ZERO)?;
        ensure!(decode.compare(true)? == 1, "a closed engine served a step, expected NaNs");
        expect(decode.check(), Some(ErrorKind::Stopped), "a step after the close")?;
        // The gate itself is closed while this replay waits for it.
        decode.launch(&[NotSubmitted], Duration::ZERO)?;
        expect(decode.close(), Some(ErrorKind::Request), "closing the gate")?;
    }
    Ok("engines and gates closed while their graphs waited".into())
}

/// DeepSeek's two tables, side by side in one destination. One of them has a damaged row.
pub(super) fn two_tables(rig: &Rig) -> Result<String> {
    let app = rig.app()?;
    let model = rig.damaged("damaged-gates.gguf", 7)?;
    let stride = model.line_bytes();
    let half = model.line_bytes() / 2;
    let stream = app.stream()?;
    let out = app.memory(2 * stride)?;
    let engine = rig.open(&model, &rig.config())?;
    let gate = |table| engine.gate(&GateOptions::new(table, 2, Dtype::Bf16));
    let gates = [gate(0)?, gate(1)?];
    let graph = stream.capture(|| {
        stream.fill(out.all(), UNWRITTEN)?;
        stream.record(&gates[0], out.all(), 2, Some(stride))?;
        stream.stall(Duration::from_micros(50))?;
        stream.record(&gates[1], out.all().part(half, stride + half), 2, Some(stride))
    })?;
    let rounds = rig.rounds(500);
    let mut refused = 0;
    for round in 0..rounds {
        let tokens = if round % 10 == 5 { vec![7] } else { rig.tokens(&model, 1 + round % 2) };
        let sequence = [Sequence::new(&[], &tokens)];
        for gate in &gates {
            gate.submit(stream.raw(), &GateStep::new(&sequence))?;
        }
        stream.replay(&graph)?;
        let served = stream.read(out.all())?;
        let mut expected = vec![0; 2 * stride];
        for (index, (gate, table)) in gates.iter().zip(model.checkpoint.tables()).enumerate() {
            let rows =
                table.row_ids(&sequence[0])?.into_iter().map(|id| model.oracle.row(index, id, Dtype::Bf16));
            let rows = rows.collect::<crate::Result<Vec<_>>>();
            expect(gate.check(), rows.as_ref().err().map(crate::Error::kind), "the gate's check")?;
            refused += usize::from(rows.is_err());
            let rows = rows.map_or(vec![FAILED; 2 * half], |rows| rows.concat());
            for (line, rows) in expected.chunks_mut(stride).zip(rows.chunks(half)) {
                line[index * half..][..half].copy_from_slice(rows);
            }
        }
        compare(&served, &expected, format_args!("tokens {tokens:?}"))?;
    }
    Ok(format!("{rounds} replays, of which {refused} met a damaged row"))
}
