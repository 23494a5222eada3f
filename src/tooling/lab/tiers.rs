//! Replays routing through an engine and a [`Tier`] for each layer, as the plug-in for llama.cpp does, but with no GPU.

use std::path::Path;

use crate::policy::Tier;
use crate::{Acquire, Config, Engine, Lease, Priority, RawBank, RawCheckpoint, RawPlane, Result};

/// For each token, each layer's ids.
pub type Routing = [Vec<Vec<u32>>];

/// What happened after the prompt.
#[derive(Debug, Default, PartialEq)]
pub struct TierCounts {
    /// The experts that were read from the disk.
    pub experts_read: u64,
    /// For each pair of a token and an expert, whether the GPU would compute it.
    pub is_on_gpu: Vec<bool>,
}

impl TierCounts {
    /// The first `prompt` tokens are one batch, on the GPU. `on_lease` is given each wave, and its layer.
    pub(crate) fn replay(
        engine: &Engine,
        routing: &Routing,
        prompt: usize,
        gpu_slots: usize,
        mut on_lease: impl FnMut(u32, &Lease),
    ) -> Result<Self> {
        let banks = engine.checkpoint().expert_banks();
        let mut tiers: Vec<Tier> = banks.iter().map(|bank| Tier::new(bank.experts(), gpu_slots)).collect();
        let (mut counts, mut read_for_prompt) = (Self::default(), 0);
        for (index, batch) in
            std::iter::once(&routing[..prompt]).chain(routing[prompt..].chunks(1)).enumerate()
        {
            let is_prompt = index == 0;
            for (layer, tier) in (0..).zip(&mut tiers) {
                let ids: Vec<u32> = batch.iter().flat_map(|token| &token[layer as usize]).copied().collect();
                let step = tier.step(&ids, ids.len() / batch.len(), is_prompt);
                // The prompt's experts have yet to be uploaded.
                let held: Vec<u32> =
                    step.active.iter().map(|placed| placed.expert).filter(|_| !is_prompt).collect();
                let priority = if is_prompt { Priority::Prefill } else { Priority::Decode };
                for lease in
                    engine.waves(&Acquire::new(layer, &ids).priority(priority).held_elsewhere(&held))?
                {
                    on_lease(layer, &lease?);
                }
                if let Some(placed) = step.promotion {
                    engine.acquire_to_copy(layer, placed.expert)?;
                }
                counts.is_on_gpu.extend(ids.iter().filter(|_| !is_prompt).map(|id| held.contains(id)));
            }
            if is_prompt {
                read_for_prompt = engine.stats().experts_read;
            }
        }
        Ok(Self { experts_read: engine.stats().experts_read - read_for_prompt, ..counts })
    }

    /// The counts with `host_slots` for each layer and half as many on the GPU, and with all of those on the host. The
    /// experts are tiny, and lie in `file`, which must have 512 bytes for each.
    pub fn against_joint(
        file: &Path,
        routing: &Routing,
        experts: u32,
        prompt: usize,
        host_slots: usize,
    ) -> Result<[Self; 2]> {
        const EXPERT_BYTES: usize = 512;
        let bank = |layer: u32| {
            let offset = u64::from(layer * experts) * EXPERT_BYTES as u64;
            let plane = RawPlane::new("weights", EXPERT_BYTES).extent(file, offset, experts);
            RawBank::new(layer).top_k(routing[0][0].len() as u32).plane(plane)
        };
        let checkpoint =
            (0..routing[0].len() as u32).map(bank).fold(RawCheckpoint::new(), RawCheckpoint::bank).open()?;
        let run = |host_slots: usize, gpu_slots: usize| {
            let settings = format!(
                "pipeline = 'inline'\nio = {{ direct = 'off', check_download = false }}\n\
                 experts = {{ slots = {host_slots}, sharing = 'pool', layout = 'padded' }}"
            );
            let engine = Engine::open(&checkpoint, &Config::from_toml(&settings)?)?;
            Self::replay(&engine, routing, prompt, gpu_slots, |_, _| {})
        };
        Ok([run(host_slots, host_slots / 2)?, run(host_slots + host_slots / 2, 0)?])
    }

    /// Of the pairs.
    pub fn share_on_gpu(&self) -> f64 {
        self.is_on_gpu.iter().filter(|&&is_on_gpu| is_on_gpu).count() as f64 / self.is_on_gpu.len() as f64
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn on_real_routing_the_two_tiers_read_about_what_joint_slots_do() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/assets/granite-1b-mixed.jsonl.gz");
        let lines = BufReader::new(flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap())).lines();
        let routing: Vec<Vec<Vec<u32>>> =
            lines.skip(1).map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 20).unwrap();
        let [tiered, joint] = TierCounts::against_joint(file.path(), &routing, 32, 32, 12).unwrap();
        let ratio = tiered.experts_read as f64 / joint.experts_read as f64;
        assert!(ratio <= 1.05, "{ratio}");
        // It holds 6 of 32 experts.
        assert!(tiered.share_on_gpu() > 0.3, "{}", tiered.share_on_gpu());
    }
}
