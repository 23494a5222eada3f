//! A topology: which thread runs which actors, and how deep the queues are.

use std::path::Path;
use std::time::Duration;
use std::{fmt, io};

use serde::Deserialize;

use super::toml_file::{self, Fault, TomlFile};
use crate::error::{Result, error};

const BUILT_IN: [(&str, &str); 3] = [
    ("inline", include_str!("../../pipelines/inline.toml")),
    ("fused", include_str!("../../pipelines/fused.toml")),
    ("staged", include_str!("../../pipelines/staged.toml")),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Role {
    Hasher,
    Deduper,
    LeaseKeeper,
    Reader,
    Decoder,
    Uploader,
}

impl Role {
    /// Listed as work flows through them, so that one pass over a thread's actors moves it furthest.
    pub const ALL: [Self; 6] =
        [Self::Hasher, Self::Deduper, Self::LeaseKeeper, Self::Reader, Self::Decoder, Self::Uploader];

    pub fn name(self) -> &'static str {
        ["hasher", "deduper", "lease-keeper", "reader", "decoder", "uploader"][self as usize]
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A thread's CPU affinity: the cores of the NUMA node, one of them, or the inherited mask.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AffinityScope {
    #[default]
    Node,
    Core,
    None,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Driver {
    #[default]
    Threads,
    Caller,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Thread {
    pub actors: Vec<Role>,
    #[serde(default = "one")]
    pub replicas: usize,
    #[serde(default, rename = "pin")]
    pub affinity: AffinityScope,
}

fn one() -> usize {
    1
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Queues {
    pub requests: usize,
    pub leases: usize,
    pub prefill_batches: usize,
    pub decode_batches: usize,
    pub reads: usize,
}

impl Default for Queues {
    fn default() -> Self {
        Self { requests: 256, leases: 1024, prefill_batches: 3, decode_batches: 8, reads: 128 }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Topology {
    name: Option<String>,
    #[serde(default)]
    driver: Driver,
    #[serde(default = "default_spin_us")]
    spin_us: u64,
    #[serde(default)]
    queues: Queues,
    #[serde(default)]
    thread: Vec<Thread>,
}

fn default_spin_us() -> u64 {
    300
}

/// A checked topology. The default is `fused`.
#[derive(Debug, Clone, PartialEq)]
pub struct Pipeline(Topology);

impl Pipeline {
    /// No threads: actors run inside the calls that submit, poll and wait.
    pub fn inline() -> Self {
        Self::built_in("inline").expect("the built-in pipelines are valid")
    }

    /// Every actor on one worker thread.
    pub fn fused() -> Self {
        Self::built_in("fused").expect("the built-in pipelines are valid")
    }

    /// A thread for each actor, bound to a core.
    pub fn staged() -> Self {
        Self::built_in("staged").expect("the built-in pipelines are valid")
    }

    fn built_in(name: &str) -> Option<Self> {
        Self::from_toml(BUILT_IN.iter().find(|(known, _)| *known == name)?.1).ok()
    }

    /// Loads a TOML file, or the built-in pipeline named `inline`, `fused` or `staged`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_beside(Path::new(""), path.as_ref())
    }

    pub(super) fn load_beside(folder: &Path, path: &Path) -> Result<Self> {
        if let Some(pipeline) = path.to_str().and_then(Self::built_in) {
            return Ok(pipeline);
        }
        let path = folder.join(path);
        if let Err(cause) = path.metadata()
            && cause.kind() == io::ErrorKind::NotFound
        {
            let name = path.display();
            let error = error!(
                Config,
                "pipeline {name} does not exist; name a TOML file, or inline, fused or staged"
            );
            return Err(error.at(&path).caused_by(&cause));
        }
        let file = TomlFile { name: &path.to_string_lossy(), text: &toml_file::read(&path)? };
        Self::parse(&file).map_err(|error| error.at(&path))
    }

    /// Parses the text of a pipeline file.
    pub fn from_toml(text: &str) -> Result<Self> {
        Self::parse(&TomlFile { name: "pipeline", text })
    }

    fn parse(file: &TomlFile<'_>) -> Result<Self> {
        let topology: Topology = file.parse()?;
        topology.check().map_err(|fault| file.locate(fault))?;
        Ok(Self(topology))
    }

    /// The same with `spin_us = 0`, for an application whose own threads want every core.
    #[must_use]
    pub fn without_spinning(mut self) -> Self {
        self.0.spin_us = 0;
        self
    }

    /// The file's `name`, or `custom`.
    pub fn name(&self) -> &str {
        self.0.name.as_deref().unwrap_or("custom")
    }

    /// How long a thread with nothing to do polls for work before it sleeps.
    pub(crate) fn spin(&self) -> Duration {
        Duration::from_micros(self.0.spin_us)
    }

    pub(crate) fn thread_count(&self) -> usize {
        self.threads().iter().map(|thread| thread.replicas).sum()
    }

    pub(crate) fn queues(&self) -> Queues {
        self.0.queues
    }

    /// Empty if the caller drives.
    pub(crate) fn threads(&self) -> &[Thread] {
        &self.0.thread
    }

    pub(crate) fn replicas(&self, role: Role) -> usize {
        self.threads().iter().find(|thread| thread.actors.contains(&role)).map_or(1, |thread| thread.replicas)
    }
}

impl Default for Pipeline {
    fn default() -> Self {
        Self::fused()
    }
}

impl Topology {
    fn check(&self) -> Result<(), Fault> {
        let name = self.name.as_deref().unwrap_or_default();
        if name.contains(char::is_control) {
            return Err(Fault::new("name", "name has a control character; use printable text"));
        }
        // `toml_file::read` lets an invalid byte through after a `#`, which a name may contain.
        if name.contains(char::REPLACEMENT_CHARACTER) {
            return Err(Fault::new("name", crate::text::NOT_UTF_8));
        }
        Fault::check_range("spin_us", self.spin_us, 0..=1_000_000)?;
        let Queues { requests, leases, prefill_batches, decode_batches, reads } = self.queues;
        Fault::check_range("queues.requests", requests, 1..=65_536)?;
        Fault::check_range("queues.leases", leases, 1..=65_536)?;
        Fault::check_range("queues.prefill_batches", prefill_batches, 1..=256)?;
        Fault::check_range("queues.decode_batches", decode_batches, 1..=256)?;
        Fault::check_range("queues.reads", reads, 1..=4096)?;
        match self.driver {
            Driver::Caller if self.thread.is_empty() => Ok(()),
            Driver::Caller => Err(Fault::new(
                "thread.0",
                "driver = \"caller\" has no threads; remove this [[thread]] or the driver line",
            )),
            Driver::Threads => self.check_threads(),
        }
    }

    fn check_threads(&self) -> Result<(), Fault> {
        let mut placed = Vec::new();
        for (index, thread) in self.thread.iter().enumerate() {
            let fault =
                |key: &str, message: String| Err(Fault::new(format!("thread.{index}.{key}"), message));
            if thread.actors.is_empty() {
                return fault("actors", "this thread has no actors; list some, or remove it".into());
            }
            if !(1..=64).contains(&thread.replicas) {
                return fault(
                    "replicas",
                    format!("replicas is {}; set it between 1 and 64", thread.replicas),
                );
            }
            for &role in &thread.actors {
                if placed.contains(&role) {
                    return fault(
                        "actors",
                        format!(
                            "{role} is placed twice; list it once, and use replicas for more readers or decoders"
                        ),
                    );
                }
                if thread.replicas > 1 && !matches!(role, Role::Reader | Role::Decoder) {
                    return fault(
                        "replicas",
                        format!(
                            "only readers and decoders can be replicated; move {role} to another thread, or set replicas = 1"
                        ),
                    );
                }
                placed.push(role);
            }
        }
        match Role::ALL.into_iter().find(|role| !placed.contains(role)) {
            None => Ok(()),
            Some(role) => Err(Fault::new(
                format!("thread.{}.actors", self.thread.len().saturating_sub(1)),
                format_args!(
                    "no thread runs {role}; add \"{role}\" to the actors of a [[thread]], or set driver = \"caller\" and have none"
                ),
            )),
        }
    }
}
