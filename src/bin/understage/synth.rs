//! `understage synth`: checkpoints to try things on.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::value_parser;
use understage::unstable::synth::{Blueprint, DeepSeek, Qwen};
use understage::unstable::sys::command::machine::free_disk_bytes;

use crate::output::folder_of;
use crate::terminal;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    family: Family,
}

#[derive(clap::Subcommand)]
enum Family {
    /// A Hugging Face folder with Qwen3.8-Flash-Next's PLE table
    Qwen {
        #[command(flatten)]
        common: Common,
        /// How rows are stored
        #[arg(long, default_value = "fp8", value_parser = ["fp8", "bf16"])]
        dtype: String,
    },
    /// A GGUF file with DeepSeek V4.1's Engram tables and Q2 experts
    Deepseek {
        #[command(flatten)]
        common: Common,
        /// Layers with routed experts [default: 2; published: 40]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(0..=128))]
        expert_layers: Option<u32>,
        /// Experts in each layer [default: 32; published: 384]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=4096))]
        experts: Option<u32>,
        /// Experts routed for each token [default: 8; published: 6]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=4096))]
        top_k: Option<u32>,
        /// The hidden size, a multiple of 256 [default: 256; published: 5120]
        #[arg(long, value_name = "N", value_parser = dimension)]
        hidden: Option<u32>,
        /// An expert's width, a multiple of 256 [default: 256; published: 2304]
        #[arg(long, value_name = "N", value_parser = dimension)]
        ffn: Option<u32>,
    },
}

#[derive(clap::Args)]
struct Common {
    /// Where to write it; this must not exist, or be an empty folder for Qwen
    out: PathBuf,
    /// About how large the tables are, such as 4GiB, or `published` for every published size
    #[arg(long, default_value = "64MiB", value_parser = table_size)]
    size: TableSize,
    /// Leave tables and experts as holes: zeros that take no space and say nothing about speed
    #[arg(long)]
    sparse: bool,
    /// The seed of the random contents
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

/// `None` is the published size.
#[derive(Clone, Copy)]
struct TableSize(Option<u64>);

fn table_size(text: &str) -> Result<TableSize, String> {
    const MAX_SIZE: ByteSize = ByteSize::gib(256);
    match text.parse::<ByteSize>() {
        _ if text == "published" => Ok(TableSize(None)),
        Ok(size) if size.0 > 0 && size <= MAX_SIZE => Ok(TableSize(Some(size.0))),
        _ => Err(format!("expected a size such as 4GiB, up to {MAX_SIZE}, or `published`")),
    }
}

fn dimension(text: &str) -> Result<u32, &'static str> {
    let valid = |size: &u32| (256..=65_536).contains(size) && size.is_multiple_of(256);
    text.parse().ok().filter(valid).ok_or("expected a multiple of 256, up to 65536")
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (common, blueprint) = match &arguments.family {
        Family::Qwen { common, dtype } => (
            common,
            Qwen { table_bytes: common.size.0, bf16: dtype == "bf16", seed: common.seed }.blueprint()?,
        ),
        Family::Deepseek { common, expert_layers, experts, top_k, hidden, ffn } => {
            let base = if common.size.0.is_some() { DeepSeek::small() } else { DeepSeek::published() };
            let experts = experts.unwrap_or(base.experts);
            let top_k = top_k.unwrap_or(base.top_k.min(experts));
            ensure!(top_k <= experts, "--top-k is {top_k}, expected at most the {experts} of --experts");
            let model = DeepSeek {
                table_bytes: common.size.0,
                expert_layers: expert_layers.unwrap_or(base.expert_layers),
                experts,
                top_k,
                hidden: hidden.unwrap_or(base.hidden),
                ffn: ffn.unwrap_or(base.ffn),
                seed: common.seed,
                alignment: base.alignment,
            };
            (common, model.blueprint())
        }
    };
    write(&blueprint, &common.out, common.sparse)?;
    terminal::print(format_args!("wrote {}, {}", common.out.display(), ByteSize(blueprint.bytes())))
}

/// Writes beside `out` and then renames, so that a failure leaves nothing.
pub fn write(blueprint: &Blueprint, out: &Path, sparse: bool) -> Result<()> {
    let context = || format!("cannot write {}", out.display());
    let is_empty_folder = out.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(
        is_empty_folder || out.symlink_metadata().is_err(),
        "{} exists already; remove it or choose another name",
        out.display()
    );
    let folder = folder_of(out);
    let needed = ByteSize(blueprint.bytes());
    let free = ByteSize(free_disk_bytes(folder).unwrap_or(u64::MAX));
    ensure!(
        sparse || needed <= free,
        "{} needs {needed}, but {free} are free; lower --size or use --sparse",
        out.display()
    );

    terminal::defer_interrupts()?;
    let scratch = tempfile::Builder::new().prefix(".understage-").tempdir_in(folder).with_context(context)?;
    let draft = scratch.path().join("checkpoint");
    let bar = terminal::progress(blueprint.bytes(), "bytes");
    let mut advance = |bytes| {
        bar.inc(bytes);
        terminal::check_interrupt().is_ok()
    };
    blueprint.write(&draft, sparse, &mut advance).with_context(context)?;
    terminal::check_interrupt()?;
    std::fs::rename(&draft, out).with_context(context)
}
