//! `understage demo`: both families end to end, on bundled real text and routing.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use understage::unstable::Oracle;
use understage::unstable::synth::{Blueprint, DeepSeek, Qwen};
use understage::{Buffer, Checkpoint, Config, Device, DirectIo, Dtype, Engine, ErrorKind, Stats};

use crate::gather::{self, Text};
use crate::input::{self, Trace};
use crate::output::scratch_folder;
use crate::timing::Timing;
use crate::{replay, serving, synth, terminal};

const PROSE: &[u8] = include_bytes!("../../../assets/prose.txt.gz");
const ROUTING: &[u8] = include_bytes!("../../../assets/granite-1b-mixed.jsonl.gz");

const TABLE_BYTES: u64 = 96 << 20;
const PREFILL_TOKENS: usize = 4096;
const DECODE_TOKENS: usize = 512;
const ROUTED_TOKENS: usize = 64;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to put the checkpoints, 250 MB in all, while it runs [default: the temporary folder]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Where the bytes go: host, cuda or cuda:N
    #[arg(long, default_value = "host")]
    device: Device,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    terminal::defer_interrupts()?;
    let folder = scratch_folder(arguments.dir.as_deref(), "understage-demo-")?;
    let tokens = input::tokens(&input::text(PROSE.to_vec())?)?;
    let trace = Trace::parse(&input::text(ROUTING.to_vec())?)?;
    let mut config = Config::default();
    config.device = arguments.device;

    let qwen = Qwen { table_bytes: Some(TABLE_BYTES), bf16: false, seed: 0 };
    let qwen = Model::open(&qwen.blueprint()?, &folder.path().join("qwen"), config.clone())?;
    let header = &trace.header;
    let deepseek = DeepSeek {
        table_bytes: Some(TABLE_BYTES),
        expert_layers: header.layers as u32,
        experts: header.experts,
        top_k: header.top_k as u32,
        ..DeepSeek::small()
    };
    config.experts.get_or_insert_default().slots = Some(16);
    let deepseek = Model::open(&deepseek.blueprint(), &folder.path().join("deepseek.gguf"), config)?;

    terminal::print(format_args!("{}\n", serving::modes(&deepseek.engine)))?;
    print_row(["", "tokens", "tokens/s", "p50 us", "reads/s", "MB/s", "memory"].map(String::from))?;
    let prompt = &tokens[..PREFILL_TOKENS];
    let reply = &tokens[PREFILL_TOKENS..][..DECODE_TOKENS];
    let mut checked = 0;
    for (name, model) in [("Qwen PLE", &qwen), ("DeepSeek Engram", &deepseek)] {
        checked += model.rows(&format!("{name} prefill"), prompt, 2048)?;
        checked += model.rows(&format!("{name} decode"), reply, 1)?;
    }
    checked += deepseek.experts("DeepSeek experts", &trace)?;

    drop((qwen, deepseek));
    folder.close().context("cannot remove the demo's checkpoints")?;
    terminal::print(format_args!(
        "\nAll {} served equal the oracle's. Memory is each engine's whole plan.\n\
         Tables this small flatter the disk: `understage synth` writes larger ones.",
        ByteSize(checked)
    ))
}

struct Model {
    engine: Engine,
    oracle: Oracle,
}

impl Model {
    fn open(blueprint: &Blueprint, path: &Path, mut config: Config) -> Result<Self> {
        synth::write(blueprint, path, false)?;
        let checkpoint = Checkpoint::open(path)?;
        let engine = match serving::open(&checkpoint, &config) {
            Err(refusal) if refusal.kind() == ErrorKind::DirectIo => {
                terminal::complain(
                    "warning",
                    "this file system has no direct I/O, so the demo sets io.direct = \"off\"",
                );
                config.io.direct = DirectIo::Off;
                serving::open(&checkpoint, &config)?
            }
            engine => engine?,
        };
        Ok(Self { engine, oracle: Oracle::open(&checkpoint)? })
    }

    /// Gathers the tokens and compares them with the oracle. Returns the number of bytes compared.
    fn rows(&self, name: &str, tokens: &[u32], chunk: usize) -> Result<u64> {
        let text = Text { tokens, mask: None };
        let before = self.engine.stats();
        let mut checked = 0;
        let timing = gather::drive(&self.engine, text, chunk, Dtype::Bf16, |range, rows, len| {
            let token_bytes = len / range.len();
            for (line, position) in range.enumerate() {
                let expected = self.oracle.gather(&text.part(position..position + 1), Dtype::Bf16)?;
                let served = contents(rows, line * token_bytes, token_bytes)?;
                ensure!(served == expected, "{name}: the rows of token {position} differ from the oracle's");
            }
            checked += len as u64;
            Ok(())
        })?;
        self.report(name, tokens.len(), &timing, before)?;
        Ok(checked)
    }

    /// Replays the trace and compares each expert with the oracle. Returns the number of bytes compared.
    fn experts(&self, name: &str, trace: &Trace) -> Result<u64> {
        let before = self.engine.stats();
        let mut checked = 0;
        let acquires = trace.acquires().take(ROUTED_TOKENS * trace.header.layers);
        let timing = replay::drive(&self.engine, acquires, |bank, id, planes| {
            let served = planes
                .iter()
                .map(|plane| contents(plane, 0, plane.len()))
                .collect::<Result<Vec<_>>>()?
                .concat();
            ensure!(
                served == self.oracle.expert(bank, id)?,
                "expert {id} of layer {} differs from the oracle's",
                bank.layer()
            );
            checked += served.len() as u64;
            Ok(())
        })?;
        self.report(name, ROUTED_TOKENS, &timing, before)?;
        Ok(checked)
    }

    fn report(&self, name: &str, tokens: usize, timing: &Timing, before: Stats) -> Result<()> {
        let after = self.engine.stats();
        let info = self.engine.info();
        let rate = |amount: f64| format!("{:.0}", amount / timing.latencies.seconds());
        print_row([
            name.to_owned(),
            tokens.to_string(),
            rate(tokens as f64),
            format!("{:.0}", timing.percentile_us(50)),
            rate((after.reads - before.reads) as f64),
            rate((after.bytes_read - before.bytes_read) as f64 / 1e6),
            ByteSize(info.host_bytes + info.device_bytes).to_string(),
        ])
    }
}

fn contents(buffer: &Buffer, offset: usize, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    buffer.read(offset, &mut bytes)?;
    Ok(bytes)
}

fn print_row([name, cells @ ..]: [String; 7]) -> Result<()> {
    terminal::print(format_args!("{name:24}{}", cells.map(|cell| format!("{cell:>9}")).join(" ").trim_end()))
}
