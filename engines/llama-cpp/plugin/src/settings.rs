//! What the user asked for. It comes from `understage llama` through the environment, or from Python.

use std::env;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use understage::{Checkpoint, Config, Device, ExpertConfig, Pipeline, SlotLayout};

use crate::lock;

#[derive(Default)]
pub struct Settings {
    /// For the whole process.
    pub memory: Option<u64>,
    /// What the program will allocate later, such as llama-server's cache of prompts.
    pub reserved_bytes: u64,
    pub config: Config,
}

static CURRENT: Mutex<Option<Arc<Settings>>> = Mutex::new(None);

impl Settings {
    pub fn current() -> Arc<Self> {
        lock(&CURRENT).clone().unwrap_or_default()
    }

    /// It keeps any settings that have been adopted.
    pub fn adopt_from_environment() -> Result<()> {
        if lock(&CURRENT).is_some() {
            return Ok(());
        }
        let variable = |name| env::var_os(name).unwrap_or_default();
        let reserved = size("UNDERSTAGE_RESERVED", &variable("UNDERSTAGE_RESERVED"))?;
        Self::adopt(&variable("UNDERSTAGE_MEMORY"), &variable("UNDERSTAGE_CONFIG"), "", reserved.unwrap_or(0))
    }

    pub fn adopt_given(memory: &CStr, config_path: &CStr, config_text: &CStr) -> Result<()> {
        let [memory, config_path] = [memory, config_path].map(|text| OsStr::from_bytes(text.to_bytes()));
        Self::adopt(memory, config_path, config_text.to_str()?, 0)
    }

    fn adopt(memory: &OsStr, config_path: &OsStr, config_text: &str, reserved_bytes: u64) -> Result<()> {
        let mut config =
            if config_path.is_empty() { Config::from_toml(config_text)? } else { Config::load(config_path)? };
        ensure!(
            config.device == Device::Host,
            "device is {}, expected host; llama.cpp decides what runs on a GPU",
            config.device
        );
        if config.pipeline == Pipeline::fused() {
            // llama.cpp's threads want every core.
            config.pipeline = config.pipeline.without_spinning();
        }
        let memory = size("memory", memory)?.or(config.memory.total.take());
        *lock(&CURRENT) = Some(Arc::new(Self { memory, reserved_bytes, config }));
        Ok(())
    }

    pub fn serves_layer(&self, layer: u32) -> bool {
        let layers = self.config.experts.as_ref().and_then(|experts| experts.layers.as_ref());
        layers.is_none_or(|layers| layers.contains(&layer))
    }

    /// These win over the memory figure.
    pub fn has_explicit_slots(&self) -> bool {
        let open = ExpertConfig::default();
        let experts = self.config.experts.as_ref();
        experts.is_some_and(|experts| experts.slots != open.slots || experts.cache_mib != open.cache_mib)
    }

    /// With these, even a model that fits is served.
    pub fn has_explicit_sizes(&self) -> bool {
        self.has_explicit_slots() || self.config.rows.cache_mib.is_some()
    }

    /// It has no `memory` yet.
    pub fn config_for(&self, checkpoint: &Checkpoint) -> Config {
        let mut config = self.config.clone();
        config.rows.enabled = !checkpoint.tables().is_empty();
        if checkpoint.expert_banks().is_empty() {
            config.experts = None;
            return config;
        }
        let experts = config.experts.get_or_insert_default();
        // The checkpoint has only the layers that are served.
        experts.layers = None;
        if experts.layout == SlotLayout::Auto && !experts.join_gate_up {
            experts.layout = SlotLayout::Padded;
        }
        // The engine wants a ceiling beside a number of slots.
        if self.has_explicit_slots() {
            experts.cache_mib = experts.cache_mib.min(1 << 40);
        }
        config
    }
}

fn size(name: &str, text: &OsStr) -> Result<Option<u64>> {
    let text = text.to_string_lossy();
    let wrong = |_| anyhow!("{name} is `{text:.80}`, expected bytes or a size such as 8GiB");
    (!text.is_empty()).then(|| Ok(text.parse::<ByteSize>().map_err(wrong)?.0)).transpose()
}
