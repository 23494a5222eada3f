//! The checks of a file system, and of the drive under it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde_json::json;
use tempfile::TempDir;
use understage::Checkpoint;
use understage::unstable::lab::{Drive, Load};
use understage::unstable::synth::DeepSeek;
use understage::unstable::sys::command::machine::{self, io_uring_refusal};

use super::Check;
use crate::{synth, terminal};

const SCRATCH_BYTES: u64 = 128 << 20;
/// Room for a few of the largest reads.
const MIN_BYTES: u64 = 4 << 20;
/// The queue depths to try. The second is a pipeline's default `queues.reads`.
const DEPTHS: [usize; 3] = [32, 128, 512];
const EXPERT_LOAD: Load = Load { depth: 8, bytes: 1 << 20 };
const PAGE_LOAD: Load = Load { depth: DEPTHS[1], bytes: 4096 };
/// Drives that sleep do so after about 100 ms.
const IDLE: Duration = Duration::from_millis(250);

pub struct Storage {
    /// The path of a file that is read, or of the folder if there is none, with links resolved.
    pub place: PathBuf,
    /// The files to read, or why there are none.
    drive: Result<Drive, String>,
    pub checkpoint: Option<Checkpoint>,
    _removed_on_drop: Option<TempDir>,
}

impl Storage {
    pub fn open(path: &Path) -> Result<Self> {
        let status = path.metadata().with_context(|| format!("cannot open {}", path.display()))?;
        ensure!(status.is_dir() || status.is_file(), "{} is neither a file nor a folder", path.display());
        let checkpoint = Checkpoint::open(path);
        let looks_like_checkpoint =
            path.join("config.json").exists() || path.extension().is_some_and(|end| end == "gguf");
        if looks_like_checkpoint && let Err(cause) = &checkpoint {
            terminal::complain("warning", format_args!("{cause}; only its drive is checked"));
        }
        let (drive, scratch) = match &checkpoint {
            Ok(checkpoint) => (Ok(Drive::under(checkpoint)?), None),
            Err(_) if status.is_file() => (Ok(Drive::of_file(path)?), None),
            Err(_) => match write_scratch(path) {
                Ok((drive, folder)) => (Ok(drive), Some(folder)),
                Err(cause) => {
                    (Err(format!("{cause:#}; name a large file or a folder that can be written")), None)
                }
            },
        };
        // A snapshot's links may lead to another drive.
        let place = drive.as_ref().ok().and_then(|drive| drive.paths().first().copied()).unwrap_or(path);
        Ok(Self {
            place: place.canonicalize()?,
            drive,
            checkpoint: checkpoint.ok(),
            _removed_on_drop: scratch,
        })
    }

    /// A check that is listed only for a checkpoint with holes.
    pub fn download(&self) -> Option<Check> {
        let holes = self.checkpoint.as_ref()?.warnings();
        let check = Check::new("download", holes.first()?, json!({ "warnings": holes }));
        Some(check.warn("Holes are served as zeros. Finish the download, or download the bad files again."))
    }

    pub fn checks(&self) -> Result<[Check; 4]> {
        let file_system = file_system(machine::file_system(&self.place));
        let direct_io = self.drive.as_ref().map_or_else(|why| Check::unknown("direct_io", why), direct_io);
        let (limits, wake_up) = match self.measurable() {
            Ok((drive, sector)) => (self.limits(drive, sector)?, wake_up(drive)?),
            Err(why) => (Check::unknown("drive", why), Check::unknown("wake_up", why)),
        };
        Ok([direct_io, file_system, limits, wake_up])
    }

    /// The drive and its alignment, or why its speed cannot be measured.
    fn measurable(&self) -> Result<(&Drive, usize), &'static str> {
        let drive = self.drive.as_ref().map_err(|_| "there is no file to read")?;
        match drive.alignment() {
            _ if drive.bytes() < MIN_BYTES => {
                Err("there is less than 4 MiB to read; name a larger file or a folder")
            }
            _ if drive.is_sparse() => {
                Err("the file is sparse or compressed, so reads may not reach the drive")
            }
            Ok(sector) => Ok((drive, sector)),
            Err(_) => Err("without direct I/O, reads may not reach the drive"),
        }
    }

    fn limits(&self, drive: &Drive, sector: usize) -> Result<Check> {
        terminal::check_interrupt()?;
        let read_us = median_us(drive.single_reads(200, Duration::ZERO)?);
        let scheduler = machine::io_scheduler(&self.place);
        let mut facts =
            json!({ "read_p50_us": read_us, "scheduler": scheduler.as_ref().map(|(name, _)| name) });
        let single = format!("one read takes {read_us:.0} us");
        if io_uring_refusal().is_some() {
            return Ok(
                Check::new("drive", single, facts).note("Its other limits are measured through io_uring.")
            );
        }

        let loads: Vec<_> = DEPTHS
            .iter()
            .map(|&depth| Load { depth, bytes: sector })
            .chain([EXPERT_LOAD, Load { bytes: PAGE_LOAD.bytes.max(sector), ..PAGE_LOAD }])
            .collect();
        let rates = drive.survey(&loads, Duration::from_millis(120))?;
        let at_default = rates[1];
        let bandwidth = rates[DEPTHS.len()] * EXPERT_LOAD.bytes as f64;
        let (&best, depth) =
            rates.iter().zip(DEPTHS).max_by(|a, b| a.0.total_cmp(b.0)).expect("there are depths");
        facts["reads_per_second"] = best.into();
        facts["depth"] = depth.into();
        facts["bytes_per_second"] = bandwidth.into();
        let summary = format!(
            "{single}; {best:.0} reads/s at depth {depth}; {}/s in 1 MiB reads",
            ByteSize(bandwidth as u64)
        );
        let is_small = drive.bytes() < 1 << 30;
        let caveat = is_small.then(|| format!("; within {}, which may flatter it", ByteSize(drive.bytes())));
        facts["file_bytes"] = drive.bytes().into();
        let mut check = Check::new("drive", summary + &caveat.unwrap_or_default(), facts);
        if sector < PAGE_LOAD.bytes && rates[DEPTHS.len() + 1] > 1.1 * at_default {
            check = check.set("io.min_read = 4096", "the drive gives more reads a second at this size");
        }
        Ok(if best < 20_000.0 {
            check.warn("A Qwen token needs up to 16 reads, and an Engram token 48. Use a local NVMe drive, or backend \"pinned\".")
        } else if let Some((_, switch)) = scheduler.filter(|(name, _)| name != "none") {
            check.note(format!(
                "An I/O scheduler costs CPU on each read. On an SSD, write `none` to {}.",
                switch.display()
            ))
        } else if depth > DEPTHS[1] && best > 1.2 * at_default {
            check.note(format!("It gives more at that depth than at the default: set queues.reads = {depth} in a pipeline file."))
        } else if best > 500_000.0 {
            check.note("One thread may not keep up with it. Compare `understage bench --pipeline staged` with the default.")
        } else {
            check
        })
    }
}

fn write_scratch(parent: &Path) -> Result<(Drive, TempDir)> {
    let folder = tempfile::Builder::new().prefix(".understage-doctor-").tempdir_in(parent);
    let folder = folder.with_context(|| format!("cannot write in {}", parent.display()))?;
    let path = folder.path().join("probe");
    let model = DeepSeek { table_bytes: Some(SCRATCH_BYTES), ..DeepSeek::small() };
    synth::write(&model.blueprint(), &path, false)?;
    Ok((Drive::of_file(&path)?, folder))
}

fn direct_io(drive: &Drive) -> Check {
    let sector = match drive.alignment() {
        Ok(sector) => sector,
        Err(_) if drive.bytes() == 0 => return Check::unknown("direct_io", "the file is empty"),
        Err(cause) => {
            return Check::new("direct_io", format!("fails on {cause}"), json!({ "available": false }))
                .warn("Move the checkpoint to ext4 or XFS. Here the page cache grows outside the budget.")
                .set("io.direct = \"off\"", "this file system has no direct I/O");
        }
    };
    let facts = json!({ "available": true, "alignment": sector });
    let check = Check::new("direct_io", format!("works, at an alignment of {sector} bytes"), facts);
    match sector {
        ..=4096 => check,
        _ => check
            .warn("Each row of a few hundred bytes costs a read that large. Use blocks of 4 KiB or less."),
    }
}

fn file_system(mount: Option<(String, PathBuf)>) -> Check {
    let Some((kind, point)) = mount else {
        return Check::unknown("file_system", "the kernel does not list its mount");
    };
    let check = Check::new("file_system", format!("{kind} at {}", point.display()), json!({ "type": kind }));
    match kind.split('.').next().unwrap_or(&kind) {
        "zfs" => check.warn(
            "ZFS fetches a whole record, 128 KiB by default, for each row. Use ext4 or XFS, or copy the \
             checkpoint into a dataset with recordsize=4K.",
        ),
        "tmpfs" | "ramfs" => {
            check.warn("Its files take up memory, outside the budget. Move the checkpoint to an SSD.")
        }
        "nfs" | "nfs4" | "cifs" | "smb3" | "ceph" | "lustre" | "9p" | "virtiofs" | "fuse" | "fuseblk" => {
            check.warn("Each read goes through a server. Copy the checkpoint to a local SSD.")
        }
        "overlay" => check.note("A mounted volume on the SSD itself spares each read a layer."),
        _ => check,
    }
}

fn wake_up(drive: &Drive) -> Result<Check> {
    terminal::check_interrupt()?;
    let busy_us = median_us(drive.single_reads(50, Duration::ZERO)?);
    Ok(judge_wake_up(busy_us, median_us(drive.single_reads(5, IDLE)?)))
}

fn judge_wake_up(busy_us: f64, idle_us: f64) -> Check {
    let summary =
        format!("a read takes {idle_us:.0} us after {IDLE:?} idle, and {busy_us:.0} us without a pause");
    let check =
        Check::new("wake_up", summary, json!({ "idle_read_p50_us": idle_us, "busy_read_p50_us": busy_us }));
    // Waking an idle core costs a few hundred microseconds too, so only a longer delay is the drive's.
    if idle_us < 2.0 * busy_us + 1000.0 {
        return check;
    }
    check
        .warn("The drive sleeps between steps. Set io.keep_alive_ms, or boot with nvme_core.default_ps_max_latency_us=0.")
        .set("io.keep_alive_ms = 50", "the drive sleeps when it is idle")
}

fn median_us(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64() * 1e6
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zfs_is_warned_of() {
        let on = |kind: &str| file_system(Some((kind.into(), "/models".into())));
        assert!(on("zfs").fix.unwrap().contains("recordsize"));
        assert!(on("ext4").fix.is_none());
    }

    #[test]
    fn only_a_drive_that_sleeps_is_kept_alive() {
        let fitted = |busy_us, idle_us| {
            let text = super::super::configuration(&[judge_wake_up(busy_us, idle_us)]);
            understage::Config::from_toml(&text).unwrap().io.keep_alive_ms
        };
        assert_eq!([fitted(80.0, 10_000.0), fitted(80.0, 400.0), fitted(8000.0, 9500.0)], [50, 0, 0]);
    }
}
