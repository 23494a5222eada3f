//! Serves a model's n-gram table rows and routed experts from SSD, straight from the checkpoint,
//! into host or CUDA memory: bit-exact, and within a fixed budget.
//!
//! Open a [`Checkpoint`], open an [`Engine`] on it with a [`Config`], and send it [`Gather`],
//! [`Rows`] and [`Acquire`] requests.
//!
//! # A prefill and decode loop
//!
//! ```
//! use std::time::Duration;
//! use understage::{Acquire, Checkpoint, Config, Dtype, Engine, Gather, Sequence};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.gguf");
//! # understage::unstable::synth::DeepSeek::small().blueprint().write(&path, false, &mut |_| true)?;
//! # let route = |token: u32, layer: u32| [token % 32, (token + layer + 1) % 32];
//! let checkpoint = Checkpoint::open(&path)?;
//! let config = Config::from_toml("memory = '64MiB'")?;
//! # let mut config = config;
//! # config.io.direct = understage::DirectIo::Off;
//! let engine = Engine::open(&checkpoint, &config)?;
//!
//! // Prefill: submit the prompt, do other work, then take the rows.
//! let mut tokens: Vec<u32> = vec![0, 671, 4787, 13769];
//! let prompt = [Sequence::new(&[], &tokens)];
//! let gather = Gather::new(&prompt, Dtype::Bf16);
//! let ticket = engine.submit_gather(&gather, engine.buffer(engine.gather_len(&gather)?)?)?;
//! let completion = engine.try_wait_for(ticket, Duration::from_secs(60))?;
//! completion.result?;
//! let rows = completion.buffer.ok_or("no buffer")?; // [token][table][head][value]
//!
//! // Decode: pass the history each step, so that rolling back needs no call.
//! let mut step_rows = vec![0; rows.len() / tokens.len()];
//! for token in [295, 270, 1354] {
//!     let step = [Sequence::new(&tokens, std::slice::from_ref(&token))];
//!     engine.gather(&Gather::new(&step, Dtype::Bf16), &mut step_rows)?;
//!
//!     for bank in checkpoint.expert_banks() {
//!         let lease = engine.acquire(&Acquire::new(bank.layer(), &route(token, bank.layer())))?;
//!         for &slot in lease.slots() {
//!             let planes = lease.planes(slot).ok_or("not leased")?; // gate, up, down
//!             assert_eq!(planes[0].len(), bank.planes()[0].bytes());
//!         }
//!     } // Dropping a lease lets its slots be reused.
//!     tokens.push(token);
//! }
//! # Ok(())
//! # }
//! ```

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("understage runs on 64-bit little-endian Linux");

mod actor;
mod checkpoint;
mod codec;
mod config;
mod device;
mod disk_cache;
mod download;
mod engine;
mod error;
mod hash;
mod hub_layout;
mod io;
mod lock;
mod log;
mod memory;
mod policy;
mod profile;
mod request;
mod reserve;
mod runtime;
#[cfg(test)]
mod sim;
mod speeds;
mod sys;
#[cfg(test)]
mod testing;
mod text;
mod time;
#[cfg(feature = "timeline")]
mod timeline;
#[cfg(any(test, feature = "cli"))]
mod tooling;
#[cfg(test)]
mod vectors;
mod workers;

pub use checkpoint::{
    Checkpoint, ExpertBank, ExternalTensor, Plane, RawBank, RawCheckpoint, RawPlane, RawTable, Table,
    TensorRole,
};
pub use codec::{DecoderKind, Dtype, QuantisedMatrix};
pub use config::{
    Backend, Config, Device, DirectIo, ExpertConfig, IoConfig, MemoryConfig, Pipeline, Policy, ReaderKind,
    RowConfig, Sharing, SlotLayout,
};
pub use device::CudaStream;
pub use download::{DownloadReport, FileReport, Verdict, VerifyOptions, verify_download};
pub use engine::{
    Completion, Engine, EngineInfo, Gate, GateOptions, GateStep, LayerStats, Lease, MemoryPlan, OpenOptions,
    Rejected, SlotArray, SlotPool, Stats, Ticket, WaitError, Waves, usable_host_bytes,
};
pub use error::{Error, ErrorKind, Result};
pub use hash::Sequence;
pub use memory::Buffer;
pub use profile::{Histogram, StageProfile};
pub use request::{Acquire, CancelToken, Gather, Priority, Rows};

/// For this project's own command, bindings, plug-in and tests. It is not part of the API, and may change at any time.
#[doc(hidden)]
pub mod unstable {
    pub use crate::checkpoint::{ContextShape, GgufExperts, GgufOutline, KeptFiles};
    pub use crate::config::{Adapter, Overrides, Source};
    pub use crate::engine::{Application, Budget, Footprint, Room};
    pub use crate::policy::{Placed, Tier, TierStep, gpu_memory};
    #[cfg(any(test, feature = "cli"))]
    pub use crate::tooling::*;

    pub mod hub_layout {
        pub use crate::hub_layout::*;
    }

    pub mod log {
        pub use crate::log::*;
    }

    pub mod monitor {
        pub use crate::engine::monitor::*;
    }

    pub mod speeds {
        pub use crate::speeds::*;
    }

    #[cfg(feature = "timeline")]
    pub mod timeline {
        pub use crate::timeline::*;
    }

    pub mod sys {
        #[cfg(feature = "cli")]
        pub use crate::sys::command;
        pub use crate::sys::{board, linking, mapped_files, pages, process, status_page, thread, trial};
    }
}
