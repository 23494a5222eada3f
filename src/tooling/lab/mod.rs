//! The parts of `bench`, `doctor` and `estimate` that need the library's internals: baseline readers, probes of the
//! machine, and single stages.

mod baseline;
mod drive;
pub mod machine;
mod mapped;
mod misses;
mod queue;
mod stages;

pub use baseline::{Baseline, Method};
pub use drive::{Drive, Load};
pub use misses::MissCounter;
pub use queue::io_uring_refusal;
pub use stages::Fp8Rows;
