//! Counts the experts that are read with a tier on a GPU, against host slots of the joint size.
//!
//!     cargo bench --bench tier -- TRACE PROMPT_TOKENS HOST_SLOTS...
//!
//! The slots are for each layer, and the tier has half as many. The engine and the policy are the real ones. The
//! experts are tiny, and nothing is uploaded or timed.

use std::fs::File;
use std::io::{BufRead, BufReader};

use anyhow::{Context, Result};
use understage::unstable::lab::TierCounts;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let [trace, prompt, sizes @ ..] = &arguments[..] else {
        anyhow::bail!("expected TRACE PROMPT_TOKENS HOST_SLOTS...")
    };
    let mut lines = BufReader::new(flate2::read::GzDecoder::new(File::open(trace)?)).lines();
    let header: serde_json::Value = serde_json::from_str(&lines.next().context("the trace is empty")??)?;
    let experts =
        header["experts"].as_u64().context("the trace does not say how many experts there are")? as u32;
    let steps: Vec<Vec<Vec<u32>>> =
        lines.map(|line| Ok(serde_json::from_str(&line?)?)).collect::<Result<_>>()?;

    let file = tempfile::NamedTempFile::new()?;
    file.as_file().set_len(steps[0].len() as u64 * u64::from(experts) * 512)?;
    for size in sizes {
        let host: usize = size.parse()?;
        let [tiered, joint] = TierCounts::against_joint(file.path(), &steps, experts, prompt.parse()?, host)?;
        println!(
            "{host} + {} slots: {} experts read, {:.3} times those of joint slots; {:.0}% of the pairs on the GPU",
            host / 2,
            tiered.experts_read,
            tiered.experts_read as f64 / joint.experts_read as f64,
            100.0 * tiered.share_on_gpu()
        );
    }
    Ok(())
}
