//! What the user asked for. It comes from `understage llama` through the environment, or from Python.

use std::env;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use understage::unstable::{Adapter, Overrides, Source};
use understage::{Checkpoint, Config};

use crate::lock;
use crate::models::Model;

#[derive(Default)]
pub struct Settings {
    /// What the program will allocate later, such as llama-server's cache of prompts.
    pub reserved_bytes: u64,
    pub config: Config,
    /// The model whose routing is being recorded. A trace holds only one's.
    recorded: OnceLock<PathBuf>,
    /// Whether an engine has opened that trace.
    pub has_begun_record: AtomicBool,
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
        let reserved = env::var("UNDERSTAGE_RESERVED").map_or(Ok(0), |bytes| bytes.parse());
        let given = ["UNDERSTAGE_MEMORY", "UNDERSTAGE_CONFIG", "UNDERSTAGE_CONFIG_TEXT"]
            .map(|name| env::var_os(name).unwrap_or_default());
        Self::adopt(given.each_ref().map(|text| &**text), reserved.context("UNDERSTAGE_RESERVED")?)
    }

    pub fn adopt_given(given: [&CStr; 3]) -> Result<()> {
        Self::adopt(given.map(|text| OsStr::from_bytes(text.to_bytes())), 0)
    }

    /// An empty text is a setting that is left out. The file is read only if its text is not given.
    fn adopt([memory, config_path, config_text]: [&OsStr; 3], reserved_bytes: u64) -> Result<()> {
        let path = Some(Path::new(config_path)).filter(|_| !config_path.is_empty());
        let source = if config_text.is_empty() {
            Source::read(path)?
        } else {
            Source { path: path.map(Into::into), text: config_text.to_string_lossy().into() }
        };
        let mut overrides = Overrides::default();
        if !memory.is_empty() {
            overrides.set("memory", memory)?;
        }
        let config = source.load(&overrides)?;
        Adapter::refuse(&config, &["device"], "llama.cpp decides what runs on a GPU")?;
        *lock(&CURRENT) = Some(Arc::new(Self { reserved_bytes, config, ..Self::default() }));
        Ok(())
    }

    pub fn serves_layer(&self, layer: u32) -> bool {
        let layers = self.config.experts.as_ref().and_then(|experts| experts.layers.as_ref());
        layers.is_none_or(|layers| layers.contains(&layer))
    }

    /// With these, even a model that fits is served.
    pub fn has_explicit_sizes(&self) -> bool {
        let mut experts = self.config.experts.iter();
        experts.any(|experts| experts.slots.is_some() || experts.cache_mib.is_some())
            || self.config.rows.cache_mib.is_some()
    }

    pub fn config_for(&self, model: &Model, checkpoint: &Checkpoint) -> Config {
        let appends_to_record = self.has_begun_record.load(Relaxed);
        let name = model.name().filter(|_| model.expert_bytes() > 0);
        let is_recorded = name.is_some_and(|name| self.recorded.get_or_init(|| name.into()) == name);
        let adapter = Adapter { wants_all_cores: true, appends_to_record, ..Adapter::default() };
        let mut config = adapter.apply_to(&self.config);
        let experts = config.experts.get_or_insert_default();
        // The checkpoint has only the layers that are served.
        experts.layers = None;
        experts.record.take_if(|_| !is_recorded);
        config.rows.enabled = !checkpoint.tables().is_empty();
        // The check may have to read the whole file, and its contents are watched since.
        config.io.check_download &= !model.has_been_served;
        config
    }
}
