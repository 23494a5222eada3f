//! The stages of a gather, without the disk: `cargo bench --bench stages`.

use std::hint::black_box;
use std::io::read_to_string;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput};
use crossbeam::queue::ArrayQueue;
use flate2::read::GzDecoder;
use understage::unstable::lab::Fp8Rows;
use understage::unstable::synth::{DeepSeek, Qwen};
use understage::{Checkpoint, Config, DecoderKind, DirectIo, Dtype, Engine, Gather, Pipeline, Sequence};

const PROSE: &[u8] = include_bytes!("../assets/prose.txt.gz");
const PREFILL_TOKENS: usize = 2048;

type Families = [(&'static str, Checkpoint); 2];

fn main() -> anyhow::Result<()> {
    // Sparse files are enough, because every row comes from the cache. They allow the published head sizes.
    let folder = tempfile::tempdir()?;
    let qwen = folder.path().join("qwen");
    let engram = folder.path().join("engram.gguf");
    Qwen { table_bytes: None, bf16: false, seed: 0 }.blueprint()?.write(&qwen, true, &mut |_| true)?;
    DeepSeek { table_bytes: None, ..DeepSeek::small() }.blueprint().write(&engram, true, &mut |_| true)?;
    let families = [("qwen", Checkpoint::open(qwen)?), ("engram", Checkpoint::open(engram)?)];
    let text = read_to_string(GzDecoder::new(PROSE))?;
    let tokens: Vec<u32> = text.lines().take(PREFILL_TOKENS).map(str::parse).collect::<Result<_, _>>()?;

    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    hashing(&mut criterion, &families, &tokens);
    dedupe(&mut criterion, &families, &tokens);
    decoding(&mut criterion);
    queues(&mut criterion, &families[0].1, &tokens);
    criterion.final_summary();
    Ok(())
}

/// An engine whose cache holds the rows of some tokens.
struct Warm<'a> {
    engine: Engine,
    sequences: [Sequence<'a>; 1],
    out: Vec<u8>,
}

impl<'a> Warm<'a> {
    fn new(checkpoint: &Checkpoint, pipeline: Pipeline, tokens: &'a [u32]) -> Self {
        let mut config = Config::default();
        config.pipeline = pipeline;
        config.io.direct = DirectIo::Off;
        let engine = Engine::open(checkpoint, &config).unwrap();
        let sequences = [Sequence::new(&[], tokens)];
        let out = vec![0; engine.gather_len(&Gather::new(&sequences, Dtype::Raw)).unwrap()];
        let mut warm = Self { engine, sequences, out };
        warm.gather();
        warm
    }

    fn gather(&mut self) {
        self.engine.gather(&Gather::new(&self.sequences, Dtype::Raw), &mut self.out).unwrap();
    }

    /// The total service time of one actor since the engine opened.
    fn service_time(&self, actor: &str) -> Duration {
        let stage = self.engine.profile().into_iter().find(|stage| stage.actor == actor).unwrap();
        stage.service.mean().mul_f64(stage.service.count() as f64)
    }
}

/// From tokens to every head's row id.
fn hashing(criterion: &mut Criterion, families: &Families, tokens: &[u32]) {
    let mut group = criterion.benchmark_group("hashing");
    group.throughput(Throughput::Elements(tokens.len() as u64));
    for (name, checkpoint) in families {
        group.bench_function(*name, |bencher| {
            bencher.iter(|| {
                for table in checkpoint.tables() {
                    drop(black_box(table.row_ids(&Sequence::new(&[], tokens))));
                }
            })
        });
    }
}

/// The deduper's own time for a prefill batch of prose: merging repeats, and finding them in the cache.
fn dedupe(criterion: &mut Criterion, families: &Families, tokens: &[u32]) {
    let mut group = criterion.benchmark_group("dedupe");
    group.throughput(Throughput::Elements(tokens.len() as u64)).sample_size(30);
    for (name, checkpoint) in families {
        let mut warm = Warm::new(checkpoint, Pipeline::inline(), tokens);
        group.bench_function(*name, |bencher| {
            bencher.iter_custom(|iterations| {
                let before = warm.service_time("deduper");
                for _ in 0..iterations {
                    warm.gather();
                }
                warm.service_time("deduper").saturating_sub(before)
            })
        });
    }
}

/// FP8 to BF16 beside `memcpy`, for the rows of a batched decode step and of a prefill request.
fn decoding(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("decoding");
    group.sample_size(30);
    for count in [32 * 16, PREFILL_TOKENS * 16] {
        for decoder in [DecoderKind::Scalar, DecoderKind::Avx2, DecoderKind::Avx512, DecoderKind::Neon] {
            // A decoder that this processor lacks gives an error, and is left out.
            for mut rows in Fp8Rows::both(count, decoder).into_iter().flatten() {
                let codec = rows.codec();
                let id = |side: &str| BenchmarkId::new(format!("{codec}/{side}"), count);
                group.throughput(Throughput::Bytes(rows.output_bytes() as u64));
                if decoder == DecoderKind::Scalar {
                    group.bench_function(id("memcpy"), |bencher| bencher.iter(|| rows.copy()));
                }
                group.bench_function(id(&decoder.to_string()), |bencher| bencher.iter(|| rows.decode()));
            }
        }
    }
}

/// One message through an inbox, and one cached token through each pipeline's queues and threads.
fn queues(criterion: &mut Criterion, checkpoint: &Checkpoint, tokens: &[u32]) {
    let mut group = criterion.benchmark_group("queues");
    let inbox = ArrayQueue::new(256);
    group.bench_function("push and pop", |bencher| {
        bencher.iter(|| (inbox.push(black_box([0u64; 8])), inbox.pop()))
    });
    for pipeline in [Pipeline::inline(), Pipeline::fused(), Pipeline::staged()] {
        let id = BenchmarkId::new("round trip", pipeline.name());
        let mut warm = Warm::new(checkpoint, pipeline, &tokens[..1]);
        // A blocking call could answer from the cache without entering a queue.
        let mut buffer = Some(std::mem::take(&mut warm.out).into());
        let gather = Gather::new(&warm.sequences, Dtype::Raw);
        group.bench_function(id, |bencher| {
            bencher.iter(|| {
                let ticket = warm.engine.submit_gather(&gather, buffer.take().unwrap()).unwrap();
                buffer = warm.engine.try_wait_for(ticket, Duration::MAX).unwrap().buffer;
            })
        });
    }
}
