//! The parts of `bench`, `doctor` and `estimate` that need the library's internals: baseline readers, probes of the
//! machine, and single stages.

mod baseline;
mod drive;
mod machine;
mod mapped;
mod misses;
mod stages;
mod tiers;

pub use baseline::{Baseline, Method};
pub use drive::{Drive, Load};
pub use machine::{GpuFacts, chosen_node, first_gpu};
pub use misses::MissCounter;
pub use stages::Fp8Rows;
pub use tiers::TierCounts;

pub use crate::checkpoint::folder::survey::{StoredTensor, Survey};
