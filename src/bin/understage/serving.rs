//! What the commands that open an engine have in common.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bytesize::ByteSize;
use indicatif::ProgressBar;
use serde_json::{Value, json};
use understage::unstable::sys::process::peak_resident_bytes;
use understage::unstable::timeline::Recorder;
use understage::unstable::{Adapter, Overrides, Source};
use understage::{Checkpoint, Config, Device, Engine, OpenOptions};

use crate::output::Output;
use crate::profile::{stages_json, stages_table, write_trace};
use crate::slots::Slots;
use crate::{terminal, warnings};

#[derive(clap::Args)]
pub struct Options {
    /// A deployment's TOML file; other flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// All the memory to use, such as 8GiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// A copy of the model on another drive, or of some of its files, which shares the reads; may be repeated
    #[arg(long, value_name = "PATH")]
    mirror: Vec<PathBuf>,
    /// A topology's TOML file, or inline, fused or staged
    #[arg(long, value_name = "FILE")]
    pipeline: Option<PathBuf>,
    /// Where the bytes go: host, cuda or cuda:N
    #[arg(long)]
    device: Option<Device>,
    /// Write a trace that Perfetto opens, and print each stage's queue wait and service time
    #[arg(long, value_name = "FILE")]
    pub profile: Option<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
}

impl Options {
    /// `others` has the command's own flags.
    pub fn config(&self, others: Overrides) -> Result<Config> {
        let Self { memory, device, .. } = *self;
        let (pipeline, mirror) = (self.pipeline.clone(), self.mirror.clone());
        let overrides = Overrides { memory, device, pipeline, mirror, ..others };
        Ok(Source::read(self.config.as_deref())?.load(&overrides)?)
    }

    /// The files that these options name, and `others`. No output may replace one.
    pub fn inputs<'a>(&'a self, others: impl IntoIterator<Item = &'a PathBuf>) -> Vec<&'a Path> {
        let own = self.config.iter().chain(&self.pipeline).chain(&self.mirror);
        others.into_iter().chain(own).map(PathBuf::as_path).collect()
    }

    /// Runs `work`, prints the library's warnings as they come, and writes a trace if that was asked for.
    pub fn traced<T>(&self, inputs: &[&Path], work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(path) = &self.profile else {
            warnings::subscribe(None)?;
            return work();
        };
        let output = Output::create(path, inputs)?;
        let recorder = Recorder::start();
        warnings::subscribe(Some(recorder.clone()))?;
        let outcome = work()?;
        write_trace(&recorder, output)?;
        Ok(outcome)
    }

    /// With `--json`, prints `figures` together with the engine's own. Otherwise prints `summary` on standard
    /// error, which leaves standard output free for `--out`.
    pub fn report(&self, engine: &Engine, mut figures: Value, summary: &str) -> Result<()> {
        let info = engine.info();
        let stats = engine.stats();
        if self.profile.is_some() {
            let stages = engine.profile();
            terminal::note(stages_table(&stages));
            figures["stages"] = stages_json(&stages);
        }
        if !self.json {
            let reads =
                format!("{} reads, of which {} was useful", stats.reads, ByteSize(stats.useful_bytes));
            terminal::note(format_args!("{summary}\n{stats}\n{reads}; {}", modes(engine)));
            return Ok(());
        }
        for (name, count) in json!(stats).as_object().into_iter().flatten() {
            figures[name] = count.clone();
        }
        figures["peak_rss_bytes"] = peak_resident_bytes().into();
        figures["engine"] = json!({
            "pipeline": info.pipeline,
            "device": info.device.to_string(),
            "backend": info.backend.to_string(),
            "reader": info.reader.to_string(),
            "direct_io": info.direct_io,
            "alignment": info.alignment,
            "decoder": info.decoder.to_string(),
            "numa_node": info.numa_node,
            "host_bytes": info.host_bytes,
            "cache_bytes": info.cache_bytes,
            "device_bytes": info.device_bytes,
            "experts": Slots::new(engine.checkpoint(), &info.slot_pools),
            "mirrors": info.mirrors.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
            "warnings": info.warnings,
        });
        terminal::print(figures)
    }
}

/// With a memory figure they would be served unasked.
pub fn without_experts(config: &Config) -> Config {
    Adapter { serves_experts: false, ..Adapter::default() }.apply_to(config)
}

pub fn open(checkpoint: &Checkpoint, config: &Config) -> understage::Result<Engine> {
    let mut bar = None;
    let mut report = |done, total| {
        // Mirrors are compared first, and then tables are read.
        bar.take_if(|bar: &mut ProgressBar| bar.length() != Some(total) || bar.position() > done);
        bar.get_or_insert_with(|| terminal::progress(total, "bytes")).set_position(done);
    };
    let engine = Engine::open_with(checkpoint, config, OpenOptions::new().progress(&mut report))?;
    drop(bar);
    for warning in &engine.info().warnings {
        warnings::print(warning);
    }
    Ok(engine)
}

pub fn modes(engine: &Engine) -> String {
    let info = engine.info();
    let mode = if info.direct_io { "direct" } else { "buffered" };
    format!(
        "{} pipeline, {mode} {}, {} decoder, to {}",
        info.pipeline, info.reader, info.decoder, info.device
    )
}

/// What a checkpoint holds but does not serve, to end an error message with.
pub fn notes(checkpoint: &Checkpoint) -> String {
    checkpoint.notes().iter().map(|note| format!("; {note}")).collect()
}
