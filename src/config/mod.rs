//! A deployment's settings, from TOML or from code.

mod experts;
mod loader;
mod memory;
mod pipeline;
mod preference;
mod toml_file;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use bytesize::ByteSize;
use serde::de::value::{self, StrDeserializer};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

pub use experts::{ExpertConfig, Policy, Sharing, SlotLayout};
pub use loader::{Adapter, Overrides, Source};
pub(crate) use memory::Ceiling;
pub use memory::MemoryConfig;
pub use pipeline::Pipeline;
pub(crate) use pipeline::{AffinityScope, Queues, Role};
use toml_file::Fault;

use crate::codec::DecoderKind;
use crate::error::{Error, Result, ensure, error};

pub(crate) const SIZE_THE_EXPERTS: &str =
    "to serve experts, set memory, such as \"8GiB\", or experts.slots, or experts.cache_mib";

pub(crate) const MAX_DISK_CACHE_BYTES: u64 = 1 << 40;
pub(crate) const MAX_DISK_CACHE_GROUP: usize = 64;
pub(crate) const MAX_ROW_CACHE_MIB: u64 = 100_000;
const MAX_MIRRORS: usize = 1024;

/// Everything that an engine is opened with. Fields have the names of the TOML keys.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The topology.
    pub pipeline: Pipeline,
    /// Where expert slots and [`Engine::buffer`](crate::Engine::buffer)s live.
    pub device: Device,
    /// Where tables' rows come from.
    pub backend: Backend,
    /// Budgets and placement.
    pub memory: MemoryConfig,
    /// How files are read.
    pub io: IoConfig,
    /// How table rows are served.
    pub rows: RowConfig,
    /// How experts are served. Without it they are served only if [`MemoryConfig::total`] is set.
    pub experts: Option<ExpertConfig>,
    /// Whether the plug-in for llama.cpp serves even a model that fits in memory. Nothing else leaves one alone.
    pub always: bool,
    /// Files or folders with copies of the checkpoint's files, or of some of them, on other drives. Each is compared in
    /// full once, and then shares the reads.
    pub mirror: Vec<PathBuf>,
    /// Under llama.cpp and transformers: in generation, an expert that is in memory replaces one that is not, if that
    /// loses less than this share of the token's router weight. It changes the model's answers, and 0 is off.
    pub prefer_resident: f32,
    /// Whether other models are served with these same settings, so that a mirror may be one of theirs. It is for
    /// the adapters, and is no part of the API.
    #[doc(hidden)]
    pub has_other_models: bool,
}

/// `host`, `cuda`, or `cuda:N`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    #[default]
    Host,
    /// The CUDA device with this ordinal, through its primary context.
    Cuda(usize),
}

/// Where tables' rows come from. Requests and their results are the same.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Backend {
    /// The checkpoint's files, as each request needs them.
    #[default]
    Disk,
    /// Locked host memory, into which the whole tables are read when the engine opens.
    Pinned,
}

/// The `[io]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct IoConfig {
    /// The system interface that reads.
    pub reader: ReaderKind,
    /// Whether reads bypass the page cache.
    pub direct: DirectIo,
    /// Threads for each drive, in a reader that uses `pread`.
    pub pread_threads: usize,
    /// Direct reads are whole blocks of at least this many bytes, a power of two. Some drives give more reads a
    /// second at 4 KiB than at their own sector size.
    #[serde(deserialize_with = "size")]
    pub min_read: u64,
    /// Neighbouring rows are merged into reads of up to this many bytes. Each read in flight costs
    /// this much host memory.
    #[serde(deserialize_with = "size")]
    pub max_row_read: u64,
    /// Unwanted bytes that a merged read may cross between two rows' sectors.
    #[serde(deserialize_with = "size")]
    pub max_row_gap: u64,
    /// An expert's planes are read in pieces of this many bytes.
    #[serde(deserialize_with = "size")]
    pub expert_read: u64,
    /// Bytes of experts in flight on each drive while decode is reading rows. At other times four times as many may be.
    /// More can give more bandwidth, and makes the rows wait longer.
    #[serde(deserialize_with = "size")]
    pub expert_window: u64,
    /// Reads a sector of each of the checkpoint's drives this often, for 30 s after the last real read, so that a drive does
    /// not fall asleep between steps. 0 turns it off.
    pub keep_alive_ms: u64,
    /// Whether a file that looks partly downloaded is refused. Without this its holes are served as zeros, which
    /// is for sparse test files.
    pub check_download: bool,
}

/// The system interface that reads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReaderKind {
    /// io_uring or, with a warning where it is missing or denied, `pread`.
    #[default]
    Auto,
    /// io_uring, or an error.
    IoUring,
    /// A pool of threads that call `pread`.
    Pread,
}

/// Whether reads bypass the page cache.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DirectIo {
    /// Direct where a probe read works. Elsewhere buffered with a warning, or an error if
    /// [the model requires it](crate::Checkpoint::requires_direct_io).
    #[default]
    Auto,
    /// Direct, or an error.
    Required,
    /// Buffered, for every model. The page cache then grows outside the budget.
    Off,
}

/// The `[rows]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RowConfig {
    /// Turn this off to serve only experts, with no memory for rows.
    pub enabled: bool,
    /// Tokens in a prefill batch, within which repeats are read once. A batch costs about one
    /// table's stored rows for this many tokens. Small ones let decode in sooner; with no cache, raise it.
    pub batch_tokens: usize,
    /// Tokens in a decode batch. Requests up to this size have decode priority by default.
    pub decode_tokens: usize,
    /// The cache of n-grams and rows, or 0 for none. Left out, it gets a share of `memory.total`, or else
    /// 256 MiB if the budget and the machine have room for that.
    pub cache_mib: Option<u64>,
    /// Which instructions decode on the host.
    pub decoder: DecoderKind,
    /// A file that keeps the rows of each n-gram together, so that they cost one read. It is made if need be,
    /// learns from what is served, and outlives the process.
    pub disk_cache: Option<PathBuf>,
    /// The most bytes that this file may have. Left out, it is what the file was last given, or else 4 GiB. The
    /// index takes about 17 bytes of host memory for each record.
    #[serde(deserialize_with = "optional_size")]
    pub disk_cache_size: Option<u64>,
    /// For a table that has no hash: how many row ids in a row, from a request's start, belong to one n-gram.
    /// The disk cache leaves such a table alone without this.
    pub disk_cache_group: Option<usize>,
}

impl Config {
    pub(crate) fn validate(&self) -> Result<()> {
        self.check().map_err(|fault| error!(Config, "{}", fault.message))?;
        // These are not checked when a file is loaded, because a flag may still override its pipeline,
        // device, backend or memory.
        ensure!(
            self.io.keep_alive_ms == 0 || !self.pipeline.threads().is_empty(),
            Config,
            "io.keep_alive_ms is set, but pipeline {} has no thread to read between calls; use fused or staged",
            self.pipeline.name()
        );
        ensure!(
            self.backend == Backend::Disk || self.rows.cache_mib.unwrap_or(0) == 0,
            Config,
            "rows.cache_mib is set, but backend \"pinned\" holds every row already; leave it out"
        );
        self.validate_disk_cache()?;
        let Some(experts) = &self.experts else { return Ok(()) };
        ensure!(
            self.device != Device::Host || experts.host_cache_mib == 0,
            Config,
            "experts.host_cache_mib stands behind a GPU's slots, but device is \"host\"; give that memory to experts.slots"
        );
        if experts.layout == SlotLayout::Padded {
            let device = self.device;
            ensure!(
                device == Device::Host,
                Config,
                "experts.layout \"padded\" is for the host, but device is \"{device}\""
            );
            ensure!(
                !experts.join_gate_up,
                Config,
                "experts.join_gate_up needs experts.layout \"packed\", not \"padded\""
            );
        }
        Ok(())
    }

    fn validate_disk_cache(&self) -> Result<()> {
        let rows = &self.rows;
        ensure!(
            self.backend == Backend::Disk || rows.disk_cache.is_none(),
            Config,
            "rows.disk_cache is set, but backend \"pinned\" holds every row already; leave it out"
        );
        for (key, is_set) in
            [("size", rows.disk_cache_size.is_some()), ("group", rows.disk_cache_group.is_some())]
        {
            ensure!(
                rows.disk_cache.is_some() || !is_set,
                Config,
                "rows.disk_cache_{key} is set, but rows.disk_cache is not; give the cache's file too"
            );
        }
        Ok(())
    }

    /// How experts are served, if they are.
    pub(crate) fn served_experts(&self) -> Option<ExpertConfig> {
        self.experts.clone().or_else(|| self.memory.total.map(|_| ExpertConfig::default()))
    }

    fn check(&self) -> Result<(), Fault> {
        let Self { io, rows, .. } = self;
        if self.mirror.len() > MAX_MIRRORS {
            let count = self.mirror.len();
            return Err(Fault::new(
                "mirror",
                format_args!("mirror has {count} paths, expected at most {MAX_MIRRORS}"),
            ));
        }
        preference::parse(&self.prefer_resident.to_string())
            .map_err(|cause| Fault::new("prefer_resident", cause))?;
        Fault::check_range("io.pread_threads", io.pread_threads, 1..=1024)?;
        Fault::check_range("io.min_read", io.min_read, 512..=64 << 10)?;
        if !io.min_read.is_power_of_two() {
            return Err(Fault::new(
                "io.min_read",
                format_args!("io.min_read is {}; set it to a power of two", io.min_read),
            ));
        }
        Fault::check_range("io.max_row_read", io.max_row_read, 512..=16 << 20)?;
        Fault::check_range("io.max_row_gap", io.max_row_gap, 0..=io.max_row_read)?;
        Fault::check_range("io.expert_read", io.expert_read, 4096..=1 << 30)?;
        Fault::check_range("io.expert_window", io.expert_window, 4096..=1 << 40)?;
        Fault::check_range("io.keep_alive_ms", io.keep_alive_ms, 0..=10_000)?;
        Fault::check_range("rows.batch_tokens", rows.batch_tokens, 1..=2048)?;
        Fault::check_range("rows.decode_tokens", rows.decode_tokens, 1..=2048)?;
        Fault::check_range("rows.cache_mib", rows.cache_mib.unwrap_or(0), 0..=MAX_ROW_CACHE_MIB)?;
        Fault::check_range(
            "rows.disk_cache_size",
            rows.disk_cache_size.unwrap_or(1),
            1..=MAX_DISK_CACHE_BYTES,
        )?;
        Fault::check_range(
            "rows.disk_cache_group",
            rows.disk_cache_group.unwrap_or(2),
            2..=MAX_DISK_CACHE_GROUP,
        )?;
        if let Some(experts) = &self.experts {
            Fault::check_range("experts.slots", experts.slots.unwrap_or(1), 1..=1 << 20)?;
            Fault::check_range("experts.cache_mib", experts.cache_mib.unwrap_or(1), 1..=1 << 40)?;
            Fault::check_range("experts.host_cache_mib", experts.host_cache_mib, 0..=1 << 40)?;
            Fault::check_range("experts.gpu_cache_mib", experts.gpu_cache_mib.unwrap_or(0), 0..=1 << 40)?;
            Fault::check_range("experts.gpu_min_tokens", experts.gpu_min_tokens.unwrap_or(2), 2..=1 << 20)?;
        }
        Ok(())
    }
}

impl Device {
    pub(crate) fn cuda_ordinal(self) -> Option<usize> {
        match self {
            Self::Host => None,
            Self::Cuda(ordinal) => Some(ordinal),
        }
    }
}

impl Default for IoConfig {
    fn default() -> Self {
        Self {
            reader: ReaderKind::Auto,
            direct: DirectIo::Auto,
            pread_threads: 32,
            min_read: 512,
            max_row_read: 16 << 10,
            max_row_gap: 0,
            expert_read: 1 << 20,
            expert_window: 4 << 20,
            keep_alive_ms: 0,
            check_download: true,
        }
    }
}

impl Default for RowConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            batch_tokens: 256,
            decode_tokens: 64,
            cache_mib: None,
            decoder: DecoderKind::Auto,
            disk_cache: None,
            disk_cache_size: None,
            disk_cache_group: None,
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "host" => Some(Self::Host),
            "cuda" => Some(Self::Cuda(0)),
            _ => text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| error!(Config, "unknown device `{text}`, expected `host`, `cuda` or `cuda:N`"))
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        by_name("backend", text)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disk => "disk",
            Self::Pinned => "pinned",
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

impl fmt::Display for ReaderKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::IoUring => "io_uring",
            Self::Pread => "pread",
        })
    }
}

/// Parses `text` as the name that a TOML file uses for a variant of `T`.
fn by_name<T: DeserializeOwned>(key: &str, text: &str) -> Result<T> {
    T::deserialize(StrDeserializer::<value::Error>::new(text))
        .map_err(|cause| error!(Config, "{key}: {cause}"))
}

/// A number of bytes, or text such as `16 KiB`.
fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let size = ByteSize::deserialize(deserializer);
    size.map(|size| size.0)
        .map_err(|_| D::Error::custom("expected a number of bytes, or a size such as \"16 KiB\""))
}

fn optional_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    size(deserializer).map(Some)
}
