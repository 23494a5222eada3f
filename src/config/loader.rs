//! The one way in which settings become a [`Config`]: a file, then [`Overrides`], then what an [`Adapter`] chooses.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::preference;
use super::toml_file::{self, Fault, TomlFile};
use super::{
    Backend, Config, Device, ExpertConfig, IoConfig, MemoryConfig, Pipeline, Policy, RowConfig, Sharing,
    SlotLayout, memory,
};
use crate::error::{Result, ensure, error};

/// The text of a configuration. It is read once, because its file may be a pipe.
#[derive(Debug, Clone, Default)]
pub struct Source {
    /// The file that it came from, if any.
    pub path: Option<PathBuf>,
    /// TOML.
    pub text: String,
}

impl Source {
    /// Reads a file. With none, every setting has its default.
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let path = path.map(from_home);
        let text = path.as_deref().map(toml_file::read).transpose()?.unwrap_or_default();
        Ok(Self { path, text })
    }

    /// The configuration that it gives, with `overrides` on top.
    pub fn load(&self, overrides: &Overrides) -> Result<Config> {
        let parsed = self.parse().map_err(|error| match &self.path {
            // An error in the pipeline file that it names has that file's path.
            Some(path) if error.path().is_none() => error.at(path),
            _ => error,
        });
        overrides.apply_to(parsed?)
    }

    fn parse(&self) -> Result<Config> {
        let name = self.path.as_deref().map_or("configuration".into(), Path::to_string_lossy);
        let folder = self.path.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        let file = TomlFile { name: &name, text: &self.text };
        let ConfigFile {
            pipeline,
            device,
            backend,
            memory,
            io,
            rows,
            experts,
            always,
            mirror,
            prefer_resident,
        } = file.parse()?;
        let pipeline = match pipeline {
            Some(path) => Pipeline::load_beside(folder, &from_home(&path))
                .map_err(|cause| file.locate(Fault::new("pipeline", &cause)).following(&cause))?,
            None => Pipeline::default(),
        };
        if mirror.iter().any(|path| path.as_os_str().is_empty()) {
            return Err(file.locate(Fault::new("mirror", "mirror has an empty path")));
        }
        let mirror = mirror.iter().map(|path| folder.join(from_home(path))).collect();
        let mut config = Config {
            pipeline,
            device,
            backend,
            memory,
            io,
            rows,
            experts,
            always,
            mirror,
            prefer_resident,
            has_other_models: false,
        };
        config.written_files().for_each(|path| *path = folder.join(from_home(path)));
        config.check().map_err(|fault| file.locate(fault))?;
        Ok(config)
    }
}

/// Takes a leading `~/` for the user's home folder, as a shell would have.
fn from_home(path: &Path) -> PathBuf {
    let in_home = || Some(std::env::home_dir()?.join(path.strip_prefix("~").ok()?));
    in_home().unwrap_or_else(|| path.to_owned())
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ConfigFile {
    pipeline: Option<PathBuf>,
    #[serde(deserialize_with = "device")]
    device: Device,
    backend: Backend,
    #[serde(deserialize_with = "memory::size_or_table")]
    memory: MemoryConfig,
    io: IoConfig,
    rows: RowConfig,
    experts: Option<ExpertConfig>,
    always: bool,
    #[serde(deserialize_with = "one_or_more_paths")]
    mirror: Vec<PathBuf>,
    #[serde(deserialize_with = "preference::deserialize")]
    prefer_resident: f32,
}

fn one_or_more_paths<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a path, or a list of paths")]
    enum Paths {
        One(PathBuf),
        List(Vec<PathBuf>),
    }
    Ok(match Paths::deserialize(deserializer)? {
        Paths::One(path) => vec![path],
        Paths::List(paths) => paths,
    })
}

fn device<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Device, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

/// The settings that a flag or a keyword can give. Each replaces the configuration's key of that name.
#[derive(Debug, Clone, Default)]
#[allow(missing_docs, reason = "`Config` describes each")]
pub struct Overrides {
    pub memory: Option<ByteSize>,
    pub device: Option<Device>,
    pub backend: Option<Backend>,
    pub pipeline: Option<PathBuf>,
    pub mirror: Vec<PathBuf>,
    pub prefer_resident: Option<f32>,
    pub disk_cache: Option<PathBuf>,
    pub disk_cache_size: Option<ByteSize>,
    pub slots: Option<usize>,
    pub cache_mib: Option<u64>,
    pub host_cache_mib: Option<u64>,
    pub policy: Option<Policy>,
    pub sharing: Option<Sharing>,
}

impl Overrides {
    /// Sets one from text, such as a keyword's or a variable's.
    pub fn set(&mut self, name: &str, value: &OsStr) -> Result<()> {
        let text = value.to_string_lossy();
        let wrong = |expected| error!(Config, "{name} is `{text:.80}`, expected {expected}");
        let size = || text.parse().map_err(|_| wrong("bytes or a size such as \"8GiB\""));
        let count = || text.parse::<u64>().map_err(|_| wrong("a positive integer"));
        match name {
            "memory" => self.memory = Some(size()?),
            "device" => self.device = Some(if text == "cpu" { Device::Host } else { text.parse()? }),
            "backend" => self.backend = Some(text.parse()?),
            "pipeline" => self.pipeline = Some(value.into()),
            "disk_cache" => self.disk_cache = Some(value.into()),
            "disk_cache_size" => self.disk_cache_size = Some(size()?),
            "prefer_resident" => self.prefer_resident = Some(preference::parse(&text)?),
            "slots" => self.slots = Some(count()? as usize),
            "cache_mib" => self.cache_mib = Some(count()?),
            "policy" => self.policy = Some(text.parse()?),
            _ => return Err(error!(Config, "unknown setting {name}")),
        }
        Ok(())
    }

    /// Puts them on top of a configuration.
    pub fn apply_to(&self, mut config: Config) -> Result<Config> {
        let bytes = |size: Option<ByteSize>| size.map(|size| size.0);
        config.memory.total = bytes(self.memory).or(config.memory.total);
        config.device = self.device.unwrap_or(config.device);
        config.backend = self.backend.unwrap_or(config.backend);
        config.prefer_resident = self.prefer_resident.unwrap_or(config.prefer_resident);
        if let Some(path) = &self.pipeline {
            config.pipeline = Pipeline::load(from_home(path))?;
        }
        if !self.mirror.is_empty() {
            config.mirror = self.mirror.iter().map(|path| from_home(path)).collect();
        }
        config.rows.disk_cache = self.disk_cache.as_deref().map(from_home).or(config.rows.disk_cache);
        config.rows.disk_cache_size = bytes(self.disk_cache_size).or(config.rows.disk_cache_size);
        let Self { slots, cache_mib, host_cache_mib, policy, sharing, .. } = *self;
        if (slots, cache_mib, host_cache_mib, policy, sharing) != (None, None, None, None, None) {
            let experts = config.experts.get_or_insert_default();
            experts.slots = slots.or(experts.slots);
            experts.cache_mib = cache_mib.or(experts.cache_mib);
            experts.host_cache_mib = host_cache_mib.unwrap_or(experts.host_cache_mib);
            experts.policy = policy.unwrap_or(experts.policy);
            experts.sharing = sharing.or(experts.sharing);
        }
        Ok(config)
    }
}

/// What the adapter for an inference engine chooses. Under one, `experts.slots` is only a count.
#[derive(Debug, Clone)]
pub struct Adapter {
    /// Where it wants the bytes, if the settings are not to say.
    pub device: Option<Device>,
    /// Whether this engine is for tables.
    pub serves_tables: bool,
    /// Whether it is for experts.
    pub serves_experts: bool,
    /// Whether its kernels take packed slots, with gate and up in one array. A layout in the settings wins.
    pub takes_arrays: bool,
    /// How slots are shared, unless the settings say.
    pub sharing: Sharing,
    /// The most slots of a layer that it can use, such as a rank's share of the experts.
    pub max_slots: Option<usize>,
    /// Whether its own threads want every core. The default pipeline then does not spin.
    pub wants_all_cores: bool,
    /// Whether an earlier engine of its own has begun the trace of `experts.record`.
    pub appends_to_record: bool,
    /// Its number among several ranks. That is added to the name of each file that the engine writes.
    pub rank: Option<usize>,
}

impl Default for Adapter {
    fn default() -> Self {
        Self {
            device: None,
            serves_tables: true,
            serves_experts: true,
            takes_arrays: false,
            sharing: Sharing::Pool,
            max_slots: None,
            wants_all_cores: false,
            appends_to_record: false,
            rank: None,
        }
    }
}

impl Adapter {
    /// The user's configuration, with this adapter's choices.
    pub fn apply_to(&self, config: &Config) -> Config {
        let mut config = config.clone();
        config.device = self.device.unwrap_or(config.device);
        if self.wants_all_cores && config.pipeline == Pipeline::default() {
            config.pipeline = config.pipeline.without_spinning();
        }
        if !self.serves_tables {
            config.backend = Backend::Disk;
            let RowConfig { decode_tokens, .. } = config.rows;
            config.rows = RowConfig { enabled: false, decode_tokens, ..RowConfig::default() };
        }
        let experts = config.experts.get_or_insert_default();
        if self.serves_experts {
            experts.sharing.get_or_insert(self.sharing);
            experts.max_slots = self.max_slots;
            experts.appends_to_record = self.appends_to_record;
            experts.join_gate_up |= self.takes_arrays && experts.layout != SlotLayout::Padded;
            if experts.layout == SlotLayout::Auto && config.device == Device::Host && !experts.join_gate_up {
                experts.layout = SlotLayout::Padded;
            }
        } else {
            *experts = ExpertConfig { layers: Some(Vec::new()), ..ExpertConfig::default() };
        }
        if let Some(rank) = self.rank {
            config.written_files().for_each(|path| path.as_mut_os_string().push(format!(".rank{rank}")));
        }
        config
    }

    /// Refuses a configuration that sets one of `keys`, or anything in a table among them. The message ends with
    /// `reason`.
    pub fn refuse(config: &Config, keys: &[&str], reason: &str) -> Result<()> {
        let experts = config.experts.clone().unwrap_or_default();
        for &key in keys {
            let is_set = match key {
                "device" => config.device != Device::Host,
                "prefer_resident" => config.prefer_resident > 0.0,
                "rows.enabled" => !config.rows.enabled,
                "rows.disk_cache" => {
                    config.rows.disk_cache.is_some() || config.rows.disk_cache_size.is_some()
                }
                "experts" => experts != ExpertConfig::default(),
                "experts.layers" => experts.layers.is_some(),
                "experts.layout" => experts.layout != SlotLayout::Auto,
                "experts.join_gate_up" => experts.join_gate_up,
                _ => return Err(error!(Config, "{key} is not a key that an adapter chooses")),
            };
            ensure!(!is_set, Config, "{key} is set, but {reason}; leave it out");
        }
        Ok(())
    }
}

impl Config {
    /// Loads a TOML file. A `pipeline`, `mirror`, `rows.disk_cache` or `experts.record` path in it is relative to the file's folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Source::read(Some(path.as_ref()))?.load(&Overrides::default())
    }

    /// Parses the text of a configuration file.
    pub fn from_toml(text: &str) -> Result<Self> {
        Source { path: None, text: text.into() }.load(&Overrides::default())
    }

    fn written_files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.rows.disk_cache.iter_mut().chain(self.experts.iter_mut().flat_map(|experts| &mut experts.record))
    }
}
