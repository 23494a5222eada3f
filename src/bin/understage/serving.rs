//! What the commands that open an engine have in common.

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Value, json};
use understage::{Checkpoint, Config, Device, Engine, OpenOptions, Pipeline};

use crate::terminal;

#[derive(clap::Args)]
pub struct Options {
    /// A deployment's TOML file; other flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A topology's TOML file, or inline, fused or staged
    #[arg(long, value_name = "FILE")]
    pipeline: Option<PathBuf>,
    /// Where the bytes go: host, cuda or cuda:N
    #[arg(long)]
    device: Option<Device>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

impl Options {
    pub fn config(&self) -> Result<Config> {
        let mut config = self.config.as_ref().map(Config::load).transpose()?.unwrap_or_default();
        if let Some(path) = &self.pipeline {
            config.pipeline = Pipeline::load(path)?;
        }
        config.device = self.device.unwrap_or(config.device);
        Ok(config)
    }

    /// Prints `figures` with the engine's own, or else `summary` on standard error, which leaves
    /// standard output free for `--out`.
    pub fn report(&self, engine: &Engine, mut figures: Value, summary: &str) -> Result<()> {
        let (info, stats) = (engine.info(), engine.stats());
        if !self.json {
            let read = format!("{} reads, {}; {}", stats.reads, ByteSize(stats.bytes_read), modes(engine));
            terminal::note(format_args!("{summary}\n{read}"));
            return Ok(());
        }
        figures["reads"] = stats.reads.into();
        figures["bytes_read"] = stats.bytes_read.into();
        figures["peak_rss_bytes"] = peak_rss_bytes().into();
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
            "device_bytes": info.device_bytes,
            "warnings": info.warnings,
        });
        terminal::print(figures)
    }
}

pub fn open(checkpoint: &Checkpoint, config: &Config) -> understage::Result<Engine> {
    let mut bar = None;
    let mut report =
        |done, total| bar.get_or_insert_with(|| terminal::progress(total, "bytes")).set_position(done);
    let engine = Engine::open_with(checkpoint, config, OpenOptions::new().progress(&mut report))?;
    drop(bar);
    engine.info().warnings.iter().for_each(|warning| terminal::complain("warning", warning));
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

pub fn peak_rss_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(kib.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}
