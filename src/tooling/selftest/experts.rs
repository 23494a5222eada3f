//! Experts in their slots, and kernels that read them there.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::rig::{Model, Rig, UNWRITTEN, compare};
use super::stand_in::{Span, Stream};
use crate::{Acquire, Engine, ExpertBank, Lease};

/// Experts for each token. Where a layer has only as many slots, each acquire evicts.
const TOP_K: usize = 4;
const ID_BYTES: usize = TOP_K * size_of::<i32>();

/// Draws `TOP_K` distinct experts, as a router would.
pub(super) fn route(rig: &Rig, bank: &ExpertBank) -> Vec<u32> {
    let first = rig.below(bank.experts() as usize);
    let step = 1 + rig.below(3);
    (0..TOP_K).map(|rank| (first + rank * step) as u32 % bank.experts()).collect()
}

pub(super) fn check_lease(model: &Model, bank: &ExpertBank, lease: &Lease) -> Result<()> {
    for (&id, &slot) in lease.ids().iter().zip(lease.slots()) {
        let mut served = Vec::new();
        for plane in lease.planes(slot).context("a lease lacks one of its own slots")? {
            let start = served.len();
            served.resize(start + plane.len(), 0);
            plane.read(0, &mut served[start..])?;
        }
        compare(
            &served,
            &model.oracle.expert(bank, id)?,
            format_args!("expert {id} of layer {}", bank.layer()),
        )?;
    }
    Ok(())
}

pub(super) fn acquires(rig: &Rig) -> Result<String> {
    let model = &rig.deepseek;
    let engine = rig.open(&rig.deepseek, &rig.expert_config(12))?;
    for bank in model.checkpoint.expert_banks() {
        for _ in 0..rig.rounds(100) {
            check_lease(model, bank, &engine.acquire(&Acquire::new(bank.layer(), &route(rig, bank)))?)?;
        }
        let all = (0..bank.experts()).collect::<Vec<_>>();
        let mut served = Vec::new();
        for lease in engine.waves(&Acquire::new(bank.layer(), &all))? {
            let lease = lease?;
            check_lease(model, bank, &lease)?;
            served.extend_from_slice(lease.ids());
        }
        served.sort_unstable();
        ensure!(served == all, "the waves held experts {served:?}, expected each once");
    }
    let stats = engine.stats();
    Ok(format!(
        "{} experts in leases and waves, {} of them misses",
        stats.expert_requests, stats.expert_misses
    ))
}

pub(super) fn host_cache(rig: &Rig) -> Result<String> {
    let model = &rig.deepseek;
    let mut config = rig.expert_config(TOP_K);
    if let Some(experts) = &mut config.experts {
        experts.host_cache_mib = 8;
    }
    let engine = rig.open(model, &config)?;
    let bank = &model.checkpoint.expert_banks()[0];
    let all: Vec<u32> = (0..bank.experts()).collect();
    for ids in all.chunks(TOP_K).chain(all.chunks(TOP_K)) {
        check_lease(model, bank, &engine.acquire(&Acquire::new(bank.layer(), ids))?)?;
    }
    let read = engine.stats().experts_read;
    let misses = engine.stats().expert_misses;
    ensure!(
        read == all.len() as u64,
        "{misses} misses read {read} experts, expected each of {} once",
        all.len()
    );
    Ok(format!("{misses} misses read {read} experts"))
}

/// Enqueues kernels that copy the slots in `slot_ids` to `to`, as `[plane][expert]`.
/// The first kernel spins for `time` before it copies.
fn consume(
    stream: &Stream<'_>,
    engine: &Engine,
    bank: &ExpertBank,
    slot_ids: Span,
    to: Span,
    time: Duration,
) -> Result<()> {
    let mut at = 0;
    for array in engine.info().slot_arrays.iter().filter(|array| array.layers.contains(&bank.layer())) {
        let len = TOP_K * bank.planes()[array.plane].bytes();
        let time = if at == 0 { time } else { Duration::ZERO };
        stream.read_slots(slot_ids, Span::new(array.address, array.bytes), to.part(at, len), time)?;
        at += len;
    }
    Ok(())
}

fn check_consumed(model: &Model, bank: &ExpertBank, ids: &[u32], seen: &[u8]) -> Result<()> {
    let experts = ids.iter().map(|&id| model.oracle.expert(bank, id)).collect::<crate::Result<Vec<_>>>()?;
    let mut expected = Vec::new();
    let mut at = 0;
    for plane in bank.planes() {
        for expert in &experts {
            expected.extend(&expert[at..][..plane.bytes()]);
        }
        at += plane.bytes();
    }
    compare(seen, &expected, format_args!("what a kernel saw of experts {ids:?} of layer {}", bank.layer()))
}

/// Each lease is released while its kernel still has a while to run, and the next acquire wants its slots.
pub(super) fn slow_consumer(rig: &Rig) -> Result<String> {
    let app = rig.app()?;
    let model = &rig.deepseek;
    let rounds = rig.rounds(100);
    let bank = &model.checkpoint.expert_banks()[0];
    let streams = [app.stream()?, app.default_stream()];
    let len = TOP_K * bank.expert_bytes();
    let slot_ids = app.memory(rounds * ID_BYTES)?;
    let seen = app.memory(rounds * len)?;
    let engine = rig.open(model, &rig.expert_config(TOP_K))?;
    let routes: Vec<_> = (0..rounds).map(|_| route(rig, bank)).collect();
    for (round, ids) in routes.iter().enumerate() {
        let stream = &streams[round / 2 % 2];
        let slot_ids = slot_ids.all().nth(round, ID_BYTES);
        let lease =
            engine.acquire_on(&Acquire::new(bank.layer(), ids), &mut app.lend(slot_ids), stream.raw())?;
        consume(stream, &engine, bank, slot_ids, seen.all().nth(round, len), Duration::from_millis(10))?;
        if round % 2 == 0 { lease.release_on(stream.raw())? } else { drop(lease) }
    }
    let misses = engine.stats().expert_misses;
    // The last kernel may still run, and closing must not free its slots under it.
    engine.close()?;
    streams[1].synchronize()?;
    for (ids, seen) in routes.iter().zip(streams[0].read(seen.all())?.chunks(len)) {
        check_consumed(model, bank, ids, seen)?;
    }
    Ok(format!("{rounds} kernels of 10 ms kept their slots through {misses} misses"))
}

/// One graph for each layer, with the routing read back between them. The application owns the slots.
pub(super) fn piecewise(rig: &Rig) -> Result<String> {
    let app = rig.app()?;
    let model = &rig.deepseek;
    let config = rig.expert_config(TOP_K + 2);
    let banks = model.checkpoint.expert_banks();
    let stream = app.stream()?;
    let tokens = rig.rounds(100);
    let len = TOP_K * banks[0].expert_bytes();
    let steps = tokens * banks.len();
    let routing = app.memory(steps * ID_BYTES)?;
    let slot_ids = app.memory(ID_BYTES)?;
    let out = app.memory(len)?;
    let seen = app.memory(steps * len)?;
    let arrays = Engine::plan(&model.checkpoint, &config)?.slot_arrays;
    let arrays = arrays.iter().map(|array| app.memory(array.bytes)).collect::<crate::Result<Vec<_>>>()?;
    let slot_memory = arrays.iter().map(|array| app.lend(array.all())).collect();
    let engine = rig.open_with(model, &config, app.open_options().slot_memory(slot_memory))?;

    let piece = |bank| {
        stream.capture(|| {
            consume(&stream, &engine, bank, slot_ids.all(), out.all(), Duration::from_micros(300))
        })
    };
    let pieces = banks.iter().map(piece).collect::<Result<Vec<_>>>()?;
    let routes: Vec<_> = banks.iter().cycle().take(steps).map(|bank| route(rig, bank)).collect();
    stream.write_words(&routes.concat(), routing.all())?;
    for (step, (bank, piece)) in banks.iter().zip(&pieces).cycle().take(steps).enumerate() {
        let routed = stream.read(routing.all().nth(step, ID_BYTES))?;
        let ids: Vec<u32> = routed.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect();
        stream.fill(out.all(), UNWRITTEN)?;
        let lease = engine.acquire_on(
            &Acquire::new(bank.layer(), &ids),
            &mut app.lend(slot_ids.all()),
            stream.raw(),
        )?;
        stream.replay(piece)?;
        drop(lease);
        stream.copy(out.all(), seen.all().nth(step, len))?;
    }
    for ((bank, ids), seen) in banks.iter().cycle().zip(&routes).zip(stream.read(seen.all())?.chunks(len)) {
        check_consumed(model, bank, ids, seen)?;
    }
    engine.close()?;
    Ok(format!("{tokens} tokens through {} graphs", pieces.len()))
}
