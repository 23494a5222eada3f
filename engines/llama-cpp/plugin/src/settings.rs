//! What the user asked for. It comes from `understage llama` through the environment, or from Python.

use std::cell::RefCell;
use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf, absolute};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use anyhow::{Context, Result};
use understage::Config;
use understage::unstable::{Adapter, Overrides, Source};

use crate::host::options::Options;
use crate::lock;

#[derive(Default)]
pub struct Settings {
    pub config: Config,
    /// The model whose routing has been recorded. A trace holds only one's.
    pub recorded: OnceLock<PathBuf>,
}

static CURRENT: Mutex<Option<Arc<Settings>>> = Mutex::new(None);

impl Settings {
    pub fn current() -> Result<Arc<Self>> {
        if let Some(current) = &*lock(&CURRENT) {
            return Ok(current.clone());
        }
        let given = [
            "UNDERSTAGE_MEMORY",
            "UNDERSTAGE_PREFER_RESIDENT",
            "UNDERSTAGE_CONFIG",
            "UNDERSTAGE_CONFIG_TEXT",
        ]
        .map(|name| env::var_os(name).unwrap_or_default());
        let mirror = (0..).map_while(|number| env::var_os(format!("UNDERSTAGE_MIRROR_{number}")));
        let always = env::var_os("UNDERSTAGE_ALWAYS").is_some();
        Self::adopt(given.each_ref().map(|text| &**text), mirror.map(Into::into).collect(), always)
    }

    /// An empty text is a setting that is left out. The file is read only if its text is not given.
    pub fn adopt(
        [memory, prefer_resident, config_path, config_text]: [&OsStr; 4],
        mirror: Vec<PathBuf>,
        always: bool,
    ) -> Result<Arc<Self>> {
        let path = Some(Path::new(config_path)).filter(|_| !config_path.is_empty());
        let source = if config_text.is_empty() {
            Source::read(path)?
        } else {
            Source { path: path.map(Into::into), text: config_text.to_string_lossy().into() }
        };
        let mut overrides = Overrides { mirror, ..Overrides::default() };
        for (name, value) in [("memory", memory), ("prefer_resident", prefer_resident)] {
            if !value.is_empty() {
                overrides.set(name, value)?;
            }
        }
        let mut config = source.load(&overrides)?;
        config.always |= always;
        // A draft model and a router's models get the same settings.
        config.has_other_models = true;
        for path in &mut config.mirror {
            *path =
                absolute(&path).with_context(|| format!("cannot open the mirror `{}`", path.display()))?;
        }
        Adapter::refuse(&config, &["device"], "llama.cpp decides what runs on a GPU")?;
        Ok(lock(&CURRENT).insert(Arc::new(Self { config, ..Self::default() })).clone())
    }

    /// `layer` is that of some experts, or `None` for a table.
    pub fn serves(&self, layer: Option<u32>) -> bool {
        let layers = self.config.experts.as_ref().and_then(|experts| experts.layers.as_ref());
        layer.map_or(self.config.rows.enabled, |layer| layers.is_none_or(|layers| layers.contains(&layer)))
    }

    pub fn is_cpu_only(&self) -> bool {
        self.config.experts.as_ref().is_some_and(|experts| experts.cpu_only)
    }

    /// Whether even a model that fits is served.
    pub fn is_forced(&self) -> bool {
        let mut experts = self.config.experts.iter();
        let has_sizes = experts.any(|experts| experts.slots.is_some() || experts.cache_mib.is_some());
        self.config.always || has_sizes || self.config.rows.cache_mib.is_some()
    }
}

thread_local! {
    static OF_THREAD: RefCell<Option<Arc<Options>>> = const { RefCell::new(None) };
}

/// llama.cpp's options, as the user gave them.
pub fn options() -> Arc<Options> {
    static OF_PROCESS: LazyLock<Arc<Options>> = LazyLock::new(|| Arc::new(Options::of_this_process()));
    OF_THREAD.with_borrow(Clone::clone).unwrap_or_else(|| OF_PROCESS.clone())
}

pub fn set_options_of_thread(options: Options) {
    OF_THREAD.set(Some(Arc::new(options)));
}
