//! Turns the memory figure, which is for the whole process, into what the engines may use.

use std::fmt;

use anyhow::{Context, Result};
use bytesize::{ByteSize, MIB};
use understage::usable_host_bytes;

use crate::settings::Settings;
use crate::{messages, process};

/// Kept back for what llama.cpp, the plug-in and the kernel allocate later: this, and one byte in [`MARGIN_SHARE`].
const MIN_MARGIN_BYTES: u64 = 32 * MIB;
const MARGIN_SHARE: u64 = 64;
/// A model's context is made after it is loaded. It is guessed to take this, and one byte for so many of the model's.
const MIN_CONTEXT_BYTES: u64 = 256 * MIB;
const CONTEXT_SHARE: u64 = 8;

/// Whether a model that is about to be loaded is better left to llama.cpp.
pub fn fits(settings: &Settings, model_bytes: u64) -> bool {
    let room = || -> Result<u64> {
        let free = usable_host_bytes().unwrap_or(u64::MAX);
        let left = match settings.memory {
            Some(memory) => memory.saturating_sub(process::resident_bytes()?),
            None => usable_host_bytes().unwrap_or(0),
        };
        Ok(left.min(free).saturating_sub(settings.reserved_bytes))
    };
    let needed = model_bytes + MIN_CONTEXT_BYTES + model_bytes / CONTEXT_SHARE;
    !settings.has_explicit_sizes() && room().is_ok_and(|room| needed <= room)
}

pub struct Budget {
    /// For the whole process.
    memory: u64,
    dense_bytes: u64,
    /// The program, its contexts, and the margin.
    other_bytes: u64,
}

impl Budget {
    /// The dense weights must not be resident yet. `working_bytes` have been allocated but are not resident.
    pub fn new(settings: &Settings, dense_bytes: u64, working_bytes: u64) -> Result<Self> {
        let resident_bytes = process::resident_bytes()?;
        let of = |memory| {
            let margin = MIN_MARGIN_BYTES + memory / MARGIN_SHARE;
            Self {
                memory,
                dense_bytes,
                other_bytes: resident_bytes + working_bytes + settings.reserved_bytes + margin,
            }
        };
        let usable = usable_host_bytes();
        match settings.memory.map(of) {
            Some(given) if usable.is_none_or(|usable| given.for_engines() <= usable) => Ok(given),
            given => {
                let usable = usable.context("the free memory cannot be found; give a memory figure")?;
                let free = of(resident_bytes + usable);
                if let Some(given) = given {
                    let [given, free] = [given.memory, free.memory].map(ByteSize);
                    messages::say(format_args!("{given} is more than there is room for, so {free} is used"));
                }
                Ok(free)
            }
        }
    }

    pub fn for_engines(&self) -> u64 {
        self.memory.saturating_sub(self.dense_bytes + self.other_bytes)
    }

    /// The least figure that leaves the engines so much, in MiB. It allows for a little more being resident next time.
    pub fn min_mib(&self, engine_bytes: u64) -> u64 {
        let fixed = self.dense_bytes + self.other_bytes - self.memory / MARGIN_SHARE + engine_bytes;
        (fixed + fixed / (MARGIN_SHARE - 1)).div_ceil(MIB) + 4
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [memory, dense, other] = [self.memory, self.dense_bytes, self.other_bytes].map(ByteSize);
        write!(f, "of {memory}, the dense weights take {dense} and llama.cpp with its context {other}")
    }
}
