//! What an engine is planned and opened with.

use std::ffi::{c_char, c_void};

use bytesize::ByteSize;
use understage::unstable::{Overrides, Source};
use understage::{Buffer, Checkpoint, Config, Device, Engine, OpenOptions};

use crate::cancel::{token, understage_cancel_token};
use crate::pointer::{array, check_array, optional, path, text};
use crate::status::{Failure, Result};
use crate::tagged::{read, tagged, zeroed};

/// Bytes in host memory or, with a `CUdeviceptr` as the address, on a GPU.
#[repr(C)]
#[derive(Default)]
pub struct understage_memory {
    pub address: *mut c_void,
    pub bytes: usize,
}

/// How to open an engine. Every pointer may be NULL.
#[repr(C)]
pub struct understage_options {
    pub struct_size: usize,
    /// The text of a configuration file, such as "experts = { slots = 12, cache_mib = 1024 }".
    pub config_toml: *const c_char,
    /// Or the path of one. With neither, the defaults apply, and they serve no experts without `memory`.
    pub config_path: *const c_char,
    /// Your own memory for the expert slots, on the engine's device: one for each slot array of the plan, in
    /// that order. Keep it until the engine, its waves and its leases are freed, and only read it.
    pub slot_memory: *const understage_memory,
    pub slot_memory_count: usize,
    /// A `CUcontext` to use instead of the device's primary one. It must outlive the engine, its waves, its
    /// leases and its gates.
    pub cuda_context: *mut c_void,
    /// Cancelling it stops the reading of tables into memory, and the open fails.
    pub cancel: *const understage_cancel_token,
    /// Is called on the opening thread with the bytes of tables that are in memory so far. It must not throw.
    pub progress: Option<unsafe extern "C" fn(data: *mut c_void, done: u64, total: u64)>,
    pub progress_data: *mut c_void,
    /// Unless it is 0, all the bytes that the engine may use. It replaces the configuration's `memory`.
    pub memory: u64,
}

tagged!(understage_options, progress_data);

impl understage_memory {
    /// The memory must be on `device`, and stay the engine's for as long as the header says.
    pub(crate) unsafe fn buffer(&self, device: Device, name: &str) -> Result<Buffer> {
        check_array(self.address.cast::<u8>(), self.bytes, name)?;
        // Null can only be empty here, but a buffer's address is never 0.
        let address =
            if self.address.is_null() { align_of::<u128>() } else { self.address.expose_provenance() };
        // SAFETY: the caller vouches for it.
        Ok(unsafe { Buffer::from_raw_parts(address, self.bytes, device) })
    }
}

/// For each of these, the struct and its fields must follow the header's rules for pointers.
impl understage_options {
    pub(crate) unsafe fn read(options: *const Self) -> Result<Self> {
        // SAFETY: see above.
        Ok(optional(options, || unsafe { read(options, "options") })?.unwrap_or_else(zeroed))
    }

    pub(crate) unsafe fn config(&self) -> Result<Config> {
        // SAFETY: see above.
        let source = unsafe {
            match (self.config_toml.is_null(), self.config_path.is_null()) {
                (true, true) => Source::default(),
                (false, true) => Source { path: None, text: text(self.config_toml, "config_toml")?.into() },
                (true, false) => Source::read(Some(path(self.config_path, "config_path")?))?,
                (false, false) => {
                    return Err(Failure::argument("both config_toml and config_path are set, expected one"));
                }
            }
        };
        let memory = Some(self.memory).filter(|&bytes| bytes > 0).map(ByteSize);
        Ok(source.load(&Overrides { memory, ..Overrides::default() })?)
    }

    pub(crate) unsafe fn open(&self, checkpoint: &Checkpoint) -> Result<Engine> {
        // SAFETY: see above. The header also says how long the context and the slot memory must last.
        unsafe {
            let config = self.config()?;
            let mut report =
                self.progress.map(|call| move |done, total| call(self.progress_data, done, total));
            let mut options = OpenOptions::new().cuda_context(self.cuda_context);
            if let Some(report) = &mut report {
                options = options.progress(report);
            }
            if let Some(token) = token(self.cancel)? {
                options = options.cancel_on(token);
            }
            if !self.slot_memory.is_null() || self.slot_memory_count > 0 {
                let arrays =
                    array(self.slot_memory, self.slot_memory_count, "slot_memory")?.iter().enumerate();
                let buffers = arrays.map(|(index, memory)| {
                    memory.buffer(config.device, &format!("slot_memory[{index}].address"))
                });
                options = options.slot_memory(buffers.collect::<Result<_>>()?);
            }
            Ok(Engine::open_with(checkpoint, &config, options)?)
        }
    }
}
