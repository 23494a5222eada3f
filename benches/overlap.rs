//! How much of a miss's read is hidden behind the application's own work.
//!
//! The routing is Granite's, from assets/, and the experts are the size of its Q8_0 ones. The application is a stand-in
//! that keeps one core busy for fixed times, and its guesses are made from the trace.
//!
//! `cargo bench --bench overlap -- FOLDER [ROUNDS] [CONFIG]` writes a checkpoint of 1.4 GB there, and keeps it.

mod support;

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use anyhow::Result;
use flate2::read::GzDecoder;
use support::Arguments;
use understage::unstable::synth::DeepSeek;
use understage::{Acquire, Engine, Priority};

const TRACE: &[u8] = include_bytes!("../assets/granite-1b-mixed.jsonl.gz");
const LAYERS: usize = 24;
const EXPERTS: u32 = 32;
const MEMORY_BYTES: u64 = 500 << 20;
const STEPS: usize = 48;
/// What a token computes in each layer before its experts, and for each of them.
const ATTENTION: Duration = Duration::from_micros(800);
const EXPERT: Duration = Duration::from_micros(150);
/// How many times as long a prefill computes for those two.
const PREFILL_FACTOR: u32 = 10;
const PREFILL_EXPERT_FACTOR: u32 = 3;

/// `[step][layer]`.
type Routing = Vec<Vec<Vec<u32>>>;

#[derive(Clone, Copy)]
enum Decode {
    Whole,
    Waves,
    /// Waves in landing order, with guesses of which the first so many are right and the others random.
    Landing {
        right_guesses: Option<usize>,
    },
}

fn main() -> Result<()> {
    let Some(arguments) = Arguments::parse("overlap")? else { return Ok(()) };
    let model = DeepSeek {
        expert_layers: LAYERS as u32,
        hidden: 2048,
        ffn: 1024,
        alignment: 32,
        ..DeepSeek::small()
    };
    let checkpoint = support::checkpoint(&arguments.folder.join("overlap.gguf"), &model)?;
    let lines = BufReader::new(GzDecoder::new(TRACE)).lines().skip(1).take(STEPS);
    let routing: Routing = lines.map(|line| Ok(serde_json::from_str(&line?)?)).collect::<Result<_>>()?;
    let mut config = arguments.config.clone();
    config.rows.enabled = false;
    config.memory.total = Some(MEMORY_BYTES);

    arguments.report(|| {
        let open = || Engine::open(&checkpoint, &config);
        let whole = decode(&open()?, &routing, Decode::Whole)?;
        let waves = decode(&open()?, &routing, Decode::Waves)?;
        let landing = |right_guesses| decode(&open()?, &routing, Decode::Landing { right_guesses });
        let unguided = landing(None)?;
        let useless = landing(Some(0))?;
        let guided = landing(Some(4))?;
        let engine = open()?;
        // This touches every slot, which is slow the first time.
        prefill(&engine, true)?;
        let modest = prefill(&engine, false)?;
        let borrowing = prefill(&engine, true)?;
        Ok(vec![
            ("whole acquires, tokens/s", STEPS as f64 / whole),
            ("speed of waves / whole acquires", whole / waves),
            ("waves in landing order / whole acquires", whole / unguided),
            ("those with 4 right guesses in 8 / with none", unguided / guided),
            ("those with 8 random guesses / with none", unguided / useless),
            ("prefill that borrows the pool / one that does not", modest / borrowing),
        ])
    })
}

fn compute(time: Duration) {
    let started = Instant::now();
    while started.elapsed() < time {
        std::hint::spin_loop();
    }
}

/// The seconds that all the steps take.
fn decode(engine: &Engine, routing: &Routing, way: Decode) -> Result<f64> {
    let mut random = fastrand::Rng::with_seed(1);
    let started = Instant::now();
    for step in routing {
        for (layer, ids) in (0..).zip(step) {
            compute(ATTENTION);
            let acquire = Acquire::new(layer, ids);
            let waves = match way {
                Decode::Whole => {
                    let _lease = engine.acquire(&acquire)?;
                    compute(EXPERT * ids.len() as u32);
                    continue;
                }
                Decode::Waves => engine.waves(&acquire)?,
                Decode::Landing { .. } => engine.waves(&acquire.in_landing_order())?,
            };
            if let Decode::Landing { right_guesses: Some(right) } = way
                && let Some(next) = step.get(layer as usize + 1)
            {
                let guess = |rank| if rank < right { next[rank] } else { random.u32(..EXPERTS) };
                let guesses: Vec<u32> = (0..next.len()).map(guess).collect();
                engine.look_ahead(&Acquire::new(layer + 1, &guesses))?;
            }
            for lease in waves {
                let lease = lease?;
                compute(EXPERT * lease.ids().len() as u32);
            }
        }
    }
    Ok(started.elapsed().as_secs_f64())
}

/// The seconds of a prefill that needs every expert.
fn prefill(engine: &Engine, borrows_pool: bool) -> Result<f64> {
    let all: Vec<u32> = (0..EXPERTS).collect();
    let started = Instant::now();
    for layer in 0..LAYERS as u32 {
        compute(ATTENTION * PREFILL_FACTOR);
        let acquire = Acquire::new(layer, &all).priority(Priority::Prefill);
        for lease in engine.waves(&if borrows_pool { acquire.borrow_pool() } else { acquire })? {
            let lease = lease?;
            compute(EXPERT * PREFILL_EXPERT_FACTOR * lease.ids().len() as u32);
        }
    }
    Ok(started.elapsed().as_secs_f64())
}
