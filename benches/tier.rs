//! Counts the experts that are read with a tier on a GPU, against host slots of the joint size.
//!
//!     cargo bench --bench tier -- TRACE PROMPT_TOKENS HOST_SLOTS...
//!
//! The slots are for each layer, and the tier has half as many. The engine and the policy are the real ones. The
//! experts are tiny, and nothing is uploaded or timed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};

use anyhow::{Context, Result};
use understage::unstable::Tier;
use understage::{Acquire, Checkpoint, Config, Engine, Priority, RawBank, RawCheckpoint, RawPlane};

const EXPERT_BYTES: usize = 512;

/// For each token, each layer's ids.
type Steps = [Vec<Vec<u32>>];

struct Counts {
    /// After the prompt.
    experts_read: u64,
    share_on_gpu: f64,
}

fn replay(checkpoint: &Checkpoint, steps: &Steps, prompt: usize, host: usize, gpu: usize) -> Result<Counts> {
    let settings = format!(
        "pipeline = 'inline'\nio = {{ direct = 'off', check_download = false }}\n\
         experts = {{ slots = {host}, sharing = 'pool', layout = 'padded' }}"
    );
    let engine = Engine::open(checkpoint, &Config::from_toml(&settings)?)?;
    let top_k = steps[0][0].len();
    let mut tiers: Vec<Tier> =
        checkpoint.expert_banks().iter().map(|bank| Tier::new(bank.experts(), gpu)).collect();
    let mut uploaded = vec![BTreeSet::new(); tiers.len()];
    let (mut read_for_prompt, mut on_gpu, mut pairs) = (0, 0, 0);
    for (index, batch) in std::iter::once(&steps[..prompt]).chain(steps[prompt..].chunks(1)).enumerate() {
        let is_prompt = index == 0;
        for (layer, (tier, uploaded)) in (0..).zip(tiers.iter_mut().zip(&mut uploaded)) {
            let ids: Vec<u32> = batch.iter().flat_map(|token| &token[layer as usize]).copied().collect();
            let step = tier.step(&ids, top_k, is_prompt);
            let active: Vec<u32> = step.active.iter().map(|placed| placed.expert).collect();
            let held: Vec<u32> =
                active.iter().copied().filter(|id| !is_prompt || uploaded.contains(id)).collect();
            let priority = if is_prompt { Priority::Prefill } else { Priority::Decode };
            let acquire = Acquire::new(layer, &ids).priority(priority).held_elsewhere(&held);
            engine.waves(&acquire)?.try_for_each(|lease| lease.map(drop))?;
            if let Some(placed) = step.promotion {
                engine.acquire_to_copy(layer, placed.expert)?;
            }
            if !is_prompt {
                on_gpu += ids.iter().filter(|id| active.contains(id)).count();
                pairs += ids.len();
            }
            *uploaded = active.into_iter().collect();
        }
        if is_prompt {
            read_for_prompt = engine.stats().experts_read;
        }
    }
    Ok(Counts {
        experts_read: engine.stats().experts_read - read_for_prompt,
        share_on_gpu: on_gpu as f64 / pairs as f64,
    })
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let [trace, prompt, sizes @ ..] = &arguments[..] else {
        anyhow::bail!("expected TRACE PROMPT_TOKENS HOST_SLOTS...")
    };
    let mut lines = BufReader::new(flate2::read::GzDecoder::new(File::open(trace)?)).lines();
    let header: serde_json::Value = serde_json::from_str(&lines.next().context("the trace is empty")??)?;
    let experts =
        header["experts"].as_u64().context("the trace does not say how many experts there are")? as u32;
    let steps: Vec<Vec<Vec<u32>>> =
        lines.map(|line| Ok(serde_json::from_str(&line?)?)).collect::<Result<_>>()?;

    let file = tempfile::NamedTempFile::new()?;
    let layer_bytes = u64::from(experts) * EXPERT_BYTES as u64;
    file.as_file().set_len(steps[0].len() as u64 * layer_bytes)?;
    let bank = |layer| {
        let plane = RawPlane::new("weights", EXPERT_BYTES).extent(
            file.path(),
            u64::from(layer) * layer_bytes,
            experts,
        );
        RawBank::new(layer).top_k(steps[0][0].len() as u32).plane(plane)
    };
    let checkpoint =
        (0..steps[0].len() as u32).map(bank).fold(RawCheckpoint::new(), RawCheckpoint::bank).open()?;
    for size in sizes {
        let (host, prompt): (usize, usize) = (size.parse()?, prompt.parse()?);
        let tiered = replay(&checkpoint, &steps, prompt, host, host / 2)?;
        let joint = replay(&checkpoint, &steps, prompt, host + host / 2, 0)?;
        println!(
            "{host} + {} slots: {} experts read, {:.3} times those of joint slots; {:.0}% of the pairs on the GPU",
            host / 2,
            tiered.experts_read,
            tiered.experts_read as f64 / joint.experts_read as f64,
            100.0 * tiered.share_on_gpu
        );
    }
    Ok(())
}
