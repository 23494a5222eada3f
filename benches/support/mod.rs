//! What the benchmarks of the expert store share.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use understage::unstable::synth::DeepSeek;
use understage::{Checkpoint, Config};

/// `FOLDER [ROUNDS] [CONFIG]`.
pub struct Arguments {
    pub folder: PathBuf,
    pub rounds: usize,
    pub config: Config,
}

impl Arguments {
    /// `None` without a folder, as in a plain `cargo bench`.
    pub fn parse(bench: &str) -> Result<Option<Self>> {
        let arguments: Vec<String> =
            std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
        let Some(folder) = arguments.first() else {
            println!("{bench}: skipped; give a folder on the drive to measure");
            return Ok(None);
        };
        Ok(Some(Self {
            folder: folder.into(),
            rounds: arguments.get(1).map_or(Ok(5), |rounds| rounds.parse()).context("ROUNDS is a number")?,
            config: arguments.get(2).map(Config::load).transpose()?.unwrap_or_default(),
        }))
    }

    /// Runs the rounds, and prints each figure's median and range. The sides of a ratio take turns within a round,
    /// because a drive's speed drifts more than they differ.
    pub fn report(&self, mut round: impl FnMut() -> Result<Vec<(&'static str, f64)>>) -> Result<()> {
        let rounds: Vec<_> = (0..self.rounds).map(|_| round()).collect::<Result<_>>()?;
        for (index, (name, _)) in rounds.first().into_iter().flatten().enumerate() {
            let values: Vec<f64> = rounds.iter().map(|figures| figures[index].1).collect();
            let [low, median, high] = [0.0, 0.5, 1.0].map(|fraction| quantile(values.clone(), fraction));
            println!("{name:<56}{median:>9.3}  ({low:.3} to {high:.3})");
        }
        Ok(())
    }
}

/// Writes all the bytes of the model, unless an earlier run has.
pub fn checkpoint(path: &Path, model: &DeepSeek) -> Result<Checkpoint> {
    if !path.exists() {
        let partial = path.with_extension("partial");
        std::fs::create_dir_all(path.parent().context("the path has no folder")?)?;
        let _ = std::fs::remove_file(&partial);
        model.blueprint().write(&partial, false, &mut |_| true)?;
        std::fs::rename(partial, path)?;
    }
    Ok(Checkpoint::open(path)?)
}

pub fn quantile(mut values: Vec<f64>, fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    let index = ((values.len() as f64 * fraction) as usize).min(values.len().saturating_sub(1));
    values.get(index).copied().unwrap_or(f64::NAN)
}
