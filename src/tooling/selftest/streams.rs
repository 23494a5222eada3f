//! The engine on the application's streams and in its context: stream ordering, captures and leaks.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::experts::{check_lease, route};
use super::replays::{DecodeLoop, Step};
use super::rig::{Rig, UNWRITTEN, compare, expect};
use super::rows::check_gather;
use crate::{Acquire, Dtype, Error, ErrorKind, GateOptions, GateStep, Gather, Sequence};

const GAP: usize = 64;

/// Rows that came too early would be overwritten, and rows that came too late would not be copied.
pub(super) fn ordering(rig: &Rig) -> Result<String> {
    let app = rig.app()?;
    let model = &rig.deepseek;
    let rounds = 2 * rig.rounds(20);
    let streams = [app.stream()?, app.default_stream()];
    let line_bytes = model.line_bytes();
    let max_tokens = 150;
    let stride = line_bytes + GAP;
    let mut ahead = 0;
    let out = app.memory(max_tokens * stride)?;
    let copy = app.memory(max_tokens * stride)?;
    let engine = rig.open(model, &rig.config())?;
    for round in 0..rounds {
        let stream = &streams[round % 2];
        let tokens = rig.tokens(model, [1, max_tokens, 3][round % 3]);
        let sequence = [Sequence::new(&[], &tokens)];
        let used = out.all().part(0, tokens.len() * stride);
        stream.stall(Duration::from_millis(30))?;
        stream.fill(used, UNWRITTEN)?;
        let gather = Gather::new(&sequence, Dtype::Bf16).stride(stride).on_stream(stream.raw());
        engine.gather_into(&gather, app.lend(used)).map_err(Error::from)?;
        ahead += usize::from(stream.is_busy()?);
        stream.copy(used, copy.all())?;
        let rows = model.rows(&[], &tokens)?;
        let expected =
            rows.chunks(line_bytes).flat_map(|line| [line, &[UNWRITTEN; GAP]]).collect::<Vec<_>>().concat();
        let served = stream.read(copy.all().part(0, expected.len()))?;
        compare(&served, &expected, format_args!("{} tokens on a stream", tokens.len()))?;
    }
    Ok(format!("{rounds} gathers, of which {ahead} completed ahead of their stream"))
}

/// The engine works on through a capture without invalidating it, and refuses what must not be captured.
pub(super) fn capture(rig: &Rig) -> Result<String> {
    let app = rig.app()?;
    let model = &rig.deepseek;
    let stream = app.stream()?;
    let out = app.memory(model.line_bytes())?;
    let bank = &model.checkpoint.expert_banks()[0];
    let engine = rig.open(model, &rig.expert_config(8))?;
    let gate = engine.gate(&GateOptions::new(0, 1, Dtype::Bf16))?;
    let tokens = rig.tokens(model, 100);
    let ids = route(rig, bank);
    let step = [Sequence::new(&[], &[1])];
    let prompt = [Sequence::new(&[], &tokens)];
    let acquire = Acquire::new(bank.layer(), &ids);
    let prefill = Gather::new(&prompt, Dtype::Bf16);
    let buffer = engine.buffer(engine.gather_len(&prefill)?)?;
    let mut results = None;
    let graph = stream.capture(|| {
        stream.fill(out.all(), UNWRITTEN)?;
        results =
            Some((engine.gather_into(&prefill, buffer).map_err(Error::from)?, engine.acquire(&acquire)?));
        let refused = Some(ErrorKind::Request);
        let gather = Gather::new(&step, Dtype::Bf16).on_stream(stream.raw());
        expect(
            engine.gather_into(&gather, app.lend(out.all())).map_err(Error::from),
            refused,
            "a captured gather",
        )?;
        expect(
            engine.acquire_on(&acquire, &mut app.lend(out.all()), stream.raw()),
            refused,
            "a captured acquire",
        )?;
        expect(gate.submit(stream.raw(), &GateStep::new(&step)), refused, "a captured submit")
    })?;
    stream.replay(&graph)?;
    compare(&stream.read(out.all())?, &vec![UNWRITTEN; model.line_bytes()], "the graph's output")?;
    let (rows, lease) = results.context("nothing was captured")?;
    compare(&rows.into_vec()?, &model.rows(&[], &tokens)?, "a prefill during a capture")?;
    check_lease(model, bank, &lease)?;
    Ok("a prefill and an acquire left a global-mode capture whole".into())
}

/// Checks that repeated work leaks no device memory. Other processes use the device too, so one
/// round in five that loses nothing is enough. A leak would show in every round.
pub(super) fn flat_memory(rig: &Rig) -> Result<String> {
    let app = rig.app()?;
    let model = &rig.deepseek;
    let stream = app.stream()?;
    let slot_ids = app.memory(64)?;
    let bank = &model.checkpoint.expert_banks()[0];
    let rows = rig.open(&rig.qwen, &rig.config())?;
    let experts = rig.open(model, &rig.expert_config(8))?;
    let mut decode = DecodeLoop::new(rig, &rows, |options| options)?;
    let mut round = || -> Result<usize> {
        for _ in 0..rig.rounds(100) {
            let acquire = route(rig, bank);
            experts.acquire_on(
                &Acquire::new(bank.layer(), &acquire),
                &mut app.lend(slot_ids.all()),
                stream.raw(),
            )?;
            check_gather(&experts, model, &[], &rig.tokens(model, 1))?;
            decode.run(&[Step::Normal; 4])?;
        }
        let short_lived = rig.open(model, &rig.expert_config(32))?;
        drop(short_lived.gate(&GateOptions::new(0, 16, Dtype::Bf16))?);
        short_lived.close()?;
        Ok(app.used_bytes()?)
    };
    let mut before = round()?;
    let mut losses = Vec::new();
    for _ in 0..5 {
        let after = round()?;
        if after <= before {
            return Ok("no byte lost over replays, gathers, leases and an engine's whole life".into());
        }
        losses.push(after - before);
        before = after;
    }
    bail!("five rounds of the same work lost {losses:?} bytes of device memory, expected none")
}
