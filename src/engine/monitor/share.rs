//! How much of a model's experts is in memory.

use std::fmt;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::config::Device;
use crate::engine::Engine;
use crate::error::Result;

/// The bytes of the served experts, and of those that there is room for. It is displayed as a sentence.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpertShare {
    /// All of them.
    pub expert_bytes: u64,
    /// Those that the host's memory has room for.
    pub host_expert_bytes: u64,
    /// Those that are kept on a GPU.
    pub device_expert_bytes: u64,
    /// Those that one token uses.
    pub token_expert_bytes: u64,
}

impl fmt::Display for ExpertShare {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { expert_bytes: all, host_expert_bytes: host, device_expert_bytes: device, .. } = *self;
        let percent = |bytes: u64| 100 * u128::from(bytes) / u128::from(all.max(1));
        let (held, place) =
            if host == 0 && device > 0 { (device, "on the GPU") } else { (host, "in memory") };
        write!(f, "{}% of the experts are {place} ({} of {})", percent(held), ByteSize(held), ByteSize(all))?;
        if host > 0 && device > 0 {
            write!(f, ", and {}% on the GPU ({})", percent(device), ByteSize(device))?;
        }
        Ok(())
    }
}

impl Engine {
    /// The share that it opened with, unless it has been resized by hand since. It is for the adapters' first line,
    /// and is no part of the API.
    #[doc(hidden)]
    pub fn starting_share(&self) -> Result<ExpertShare> {
        // Elastic slots change from the first moment, while the rest of the model is still being loaded.
        let slots = if self.config.memory.elastic == Some(true) {
            Self::plan(self.checkpoint(), &self.config)?.slot_pools.iter().map(|pool| pool.slots).collect()
        } else {
            self.resizer.limits()
        };
        Ok(self.share_with(&slots))
    }

    /// With so many slots in each group.
    pub(super) fn share_with(&self, slots: &[usize]) -> ExpertShare {
        let mut share = ExpertShare::default();
        for (group, &slots) in self.experts.groups.iter().zip(slots) {
            let mut group_bytes = 0;
            for &index in &group.banks {
                let bank = &self.checkpoint().banks()[index];
                let bytes = bank.expert_bytes() as u64;
                group_bytes += bytes * u64::from(bank.experts());
                share.token_expert_bytes += bytes * u64::from(bank.top_k().unwrap_or(1));
                share.device_expert_bytes += bytes * self.shared.counters.banks[index].held_elsewhere.get();
            }
            share.expert_bytes += group_bytes;
            let held =
                u128::from(group_bytes) * slots.min(group.experts) as u128 / group.experts.max(1) as u128;
            match self.device() {
                Device::Host => share.host_expert_bytes += held as u64,
                _ => share.device_expert_bytes += held as u64,
            }
        }
        share
    }
}
