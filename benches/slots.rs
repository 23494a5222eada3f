//! The CPU time of the lease-keeper's own work, on experts that are too small for their bytes to matter.
//!
//! `cargo bench --bench slots -- FOLDER [ROUNDS] [CONFIG]` writes a checkpoint of 1.4 GB there, and keeps it.

mod support;

use std::time::Instant;

use anyhow::Result;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use support::{Arguments, quantile};
use understage::unstable::synth::DeepSeek;
use understage::{Acquire, Checkpoint, Config, Engine, ExpertConfig, Sharing, SlotLayout};

const LAYERS: u32 = 48;
const EXPERTS: u32 = 512;
const TOP_K: usize = 10;
const SLOTS: usize = 384;

fn main() -> Result<()> {
    let Some(arguments) = Arguments::parse("slots")? else { return Ok(()) };
    let write = |name: &str, expert_layers, experts| {
        let model =
            DeepSeek { expert_layers, experts, top_k: TOP_K as u32, alignment: 32, ..DeepSeek::small() };
        support::checkpoint(&arguments.folder.join(name), &model)
    };
    let deep = write("slots-deep.gguf", LAYERS, EXPERTS)?;
    let wide = write("slots-wide.gguf", 1, 8000)?;
    let open = |checkpoint: &Checkpoint, slots, sharing, layout| {
        let mut config: Config = arguments.config.clone();
        config.rows.enabled = false;
        let experts = config.experts.insert(ExpertConfig::default());
        experts.slots = Some(slots);
        experts.sharing = Some(sharing);
        experts.layout = layout;
        Engine::open(checkpoint, &config)
    };
    arguments.report(|| {
        let growth = |layout| -> Result<f64> {
            let cpu_seconds =
                |misses| all_miss_cpu_seconds(&open(&wide, misses, Sharing::Pool, layout)?, misses);
            Ok(cpu_seconds(4000)? / cpu_seconds(400)?)
        };
        let pool = open(&deep, SLOTS, Sharing::Pool, SlotLayout::Packed)?;
        let own = open(&deep, SLOTS, Sharing::Layer, SlotLayout::Packed)?;
        for engine in [&pool, &own] {
            let residents: Vec<u32> = (0..SLOTS as u32).collect();
            (0..LAYERS).try_for_each(|layer| engine.acquire(&Acquire::new(layer, &residents)).map(drop))?;
        }
        let hit_seconds = decode(&pool, SLOTS as u32)?;
        let pool_seconds = decode(&pool, EXPERTS)?;
        Ok(vec![
            ("CPU of 4,000 misses / of 400, padded", growth(SlotLayout::Padded)?),
            ("CPU of 4,000 misses / of 400, packed", growth(SlotLayout::Packed)?),
            ("an acquire that hits in the pool, us", hit_seconds * 1e6),
            ("one that misses a quarter: pool / each layer's slots", pool_seconds / decode(&own, EXPERTS)?),
        ])
    })
}

/// The mean seconds of an acquire and its release, with random ids below `experts`.
fn decode(engine: &Engine, experts: u32) -> Result<f64> {
    let mut random = fastrand::Rng::with_seed(1);
    let routing: Vec<Vec<u32>> =
        (0..100 * LAYERS).map(|_| random.choose_multiple(0..experts, TOP_K)).collect();
    let started = Instant::now();
    for (layer, ids) in (0..LAYERS).cycle().zip(&routing) {
        engine.acquire(&Acquire::new(layer, ids))?;
    }
    Ok(started.elapsed().as_secs_f64() / routing.len() as f64)
}

/// The median for one acquire that replaces every resident expert, in user and kernel time.
fn all_miss_cpu_seconds(engine: &Engine, misses: usize) -> Result<f64> {
    let cpu_seconds = || -> Result<f64> {
        let usage = getrusage(UsageWho::RUSAGE_SELF)?;
        Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
    };
    let time = |turn: usize| {
        let ids: Vec<u32> = (turn % 2 * misses..).take(misses).map(|id| id as u32).collect();
        let before = cpu_seconds()?;
        engine.acquire(&Acquire::new(0, &ids))?;
        Ok(cpu_seconds()? - before)
    };
    Ok(quantile((0..9).map(time).collect::<Result<_>>()?, 0.5))
}
