//! This machine's measured speeds, and the sizes of batches that follow from them.
//!
//! Those sizes decide how results are rounded, and the same requests must give the same tokens. So each speed is
//! measured once and stored, and one that cannot be stored is not used.
//!
//! A record is a file in the user's cache folder, named for a hash of its key. It has the bytes a second in decimal.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use twox_hash::XxHash3_64;

use crate::hub_layout::own_folder;
use crate::sys::Mapping;
use crate::sys::file::{Access, open_again, read_exact_at};

/// Its number is the version of the records' format.
const FOLDER: &str = "speeds-1";

/// The fewest tokens that a prompt's pass is wanted to have. A smaller one would read the experts several times for an agent's
/// first request, however fast the disk is.
pub const LEAST_WANTED_PASS: u64 = 4096;
/// The most. Attention takes memory for each of them, for each token of the context.
pub const MOST_WANTED_PASS: u64 = 16384;
/// Below this many tokens llama.cpp sends nothing to a GPU either.
pub const LEAST_GPU_BATCH: u64 = 32;

/// The bytes a second that are stored under `key`, which are measured first if there are none.
pub fn remembered(key: &str, measure: impl FnOnce() -> Option<u64>) -> Option<u64> {
    remembered_in(&own_folder(FOLDER)?, key, measure)
}

fn remembered_in(folder: &Path, key: &str, measure: impl FnOnce() -> Option<u64>) -> Option<u64> {
    let path = folder.join(format!("{:016x}", XxHash3_64::oneshot(key.as_bytes())));
    let read = || fs::read_to_string(&path).ok()?.strip_suffix('\n')?.parse().ok().filter(|&speed| speed > 0);
    read().or_else(|| {
        // The lock makes processes that start together agree on one measurement.
        let _lock = open_locked(&path).ok()?;
        read().or_else(|| {
            fs::write(&path, format!("{}\n", measure()?)).ok()?;
            read()
        })
    })
}

fn open_locked(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::options().append(true).create(true).open(path)?;
    file.lock()?;
    Ok(file)
}

/// The bytes a second of a few runs that each go through `bytes`, at best. The first also pays for starting threads,
/// touching memory and compiling kernels.
pub fn best_of_few(bytes: usize, mut run: impl FnMut() -> Option<()>) -> Option<u64> {
    const RUNS: usize = 4;
    let speeds = (0..RUNS).map(|_| {
        let start = Instant::now();
        run().map(|()| (bytes as f64 / start.elapsed().as_secs_f64()) as u64)
    });
    speeds.collect::<Option<Vec<u64>>>()?.into_iter().max()
}

/// How fast the drive that holds a large file reads, past the page cache.
pub fn reading(file: &File) -> Option<u64> {
    const PIECE_BYTES: usize = 8 << 20;
    const PIECES: usize = 2;
    remembered(&format!("reading from drive {}", file.metadata().ok()?.dev()), || {
        let (file, mut memory) = (open_again(file, Access::Direct).ok()?, Mapping::new(PIECE_BYTES).ok()?);
        let mut offsets = (0..).step_by(PIECE_BYTES);
        best_of_few(PIECES * PIECE_BYTES, || {
            offsets
                .by_ref()
                .take(PIECES)
                .try_for_each(|offset| read_exact_at(&file, memory.bytes_mut(), offset))
                .ok()
        })
    })
}

/// The tokens for which computing a layer's experts takes as long as moving each of them once.
///
/// `sparsity` is the layer's experts for each that a token chooses. `computing` is in bytes of weights a second, which
/// count again for each token. The result is a power of two, so that similar measurements give the same one.
fn break_even_tokens(sparsity: u64, computing: Option<u64>, moving: Option<u64>) -> u64 {
    let tokens =
        computing.zip(moving).map_or(0, |(computing, moving)| sparsity.saturating_mul(computing) / moving);
    tokens.checked_next_power_of_two().unwrap_or(u64::MAX)
}

/// The tokens of a prompt to compute in one pass if memory allows: enough for the computing to hide the reading.
pub fn wanted_pass(sparsity: u64, computing: Option<u64>, reading: Option<u64>) -> u64 {
    break_even_tokens(sparsity, computing, reading).clamp(LEAST_WANTED_PASS, MOST_WANTED_PASS)
}

/// The fewest tokens for which uploading a batch's experts takes less time than the CPU would need to compute them.
pub fn least_gpu_batch(sparsity: u64, cpu_computing: Option<u64>, uploading: Option<u64>) -> u64 {
    (break_even_tokens(sparsity, cpu_computing, uploading) / 2).clamp(LEAST_GPU_BATCH, LEAST_WANTED_PASS / 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: u64 = 1_000_000_000;

    #[test]
    fn a_speed_is_measured_once_and_again_only_if_its_record_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let speed = |key, measured| remembered_in(folder.path(), key, || measured);
        assert_eq!(speed("disk", None), None);
        assert_eq!(speed("disk", Some(600)), Some(600));
        assert_eq!(speed("disk", Some(700)), Some(600));
        let record = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
        assert_eq!(speed("other", Some(5)), Some(5));
        for (damage, measured) in [("60", 1), ("0\n", 2), ("fast\n", 3)] {
            fs::write(&record, damage).unwrap();
            assert_eq!(speed("disk", Some(measured)), Some(measured));
        }
    }

    #[test]
    fn a_speed_that_cannot_be_stored_is_not_used() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(remembered_in(&file.path().join("folder"), "disk", || Some(600)), None);
    }

    #[test]
    fn the_sample_of_format_1_is_read() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/speeds-1");
        assert_eq!(remembered_in(&folder, "sample", || None), Some(600_000_000));
    }

    #[test]
    fn a_slow_disk_gets_a_larger_pass_and_a_slow_bus_a_larger_batch() {
        let pass = |reading| wanted_pass(32, Some(400 * GB), reading);
        assert_eq!([None, Some(7 * GB), Some(2 * GB), Some(1)].map(pass), [4096, 4096, 8192, 16384]);
        let batch = |uploading| least_gpu_batch(16, Some(100 * GB), uploading);
        assert_eq!([None, Some(50 * GB), Some(10 * GB), Some(1)].map(batch), [32, 32, 128, 512]);
    }
}
