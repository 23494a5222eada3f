//! Opens, creates and resizes the file, without ever writing to one that is not a cache of ours.

use std::fs::{File, TryLockError};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::format::{Found, Header, VERSION};
use super::layout::{BLOCK, FRONT_BYTES};
use super::{Evidence, Fingerprint, Layout};
use crate::config::DirectIo;
use crate::error::{Error, Result, error};
use crate::io::Storage;
use crate::sys::file::{open_private_file, read_at};

/// How long a process waits before it tries the file's lock again, and how often it tries.
pub(super) const LOCK_RETRY: Duration = Duration::from_millis(5);
pub(super) const LOCK_ATTEMPTS: u32 = 400;

pub(crate) struct CacheFile {
    pub path: PathBuf,
    pub file: File,
    /// What the offsets and lengths of its reads must be multiples of. It is 1 without direct I/O.
    pub alignment: usize,
    pub(super) header: Header,
    pub(super) is_writable: bool,
    storage: Arc<dyn Storage>,
}

/// Keeps other processes from writing. It only saves them from undoing each other's work, because no record is
/// trusted anyway.
pub(super) struct WriteLock<'a>(&'a File);

impl<'a> WriteLock<'a> {
    /// `None` if another has it. A file system with no locks always gives it.
    pub fn try_new(file: &'a File) -> Option<Self> {
        (!matches!(file.try_lock(), Err(TryLockError::WouldBlock))).then(|| Self(file))
    }
}

impl Drop for WriteLock<'_> {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Why an engine goes without the cache that it was given.
enum Failure {
    /// The setting is wrong, so the engine does not open.
    Setting(Error),
    /// The machine is in the way, which gives a warning.
    Machine(String),
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Machine(cause.to_string())
    }
}

fn wrong_setting(path: &Path, fault: &str) -> Failure {
    Failure::Setting(error!(Config, "rows.disk_cache is {}, {fault}", path.display()).at(path))
}

/// The size that the cache at `path` was last given, if there is one. It refuses a file that is something else.
pub(crate) fn stored_size(path: &Path) -> Result<Option<u64>> {
    match inspect(path) {
        Ok(Some((_, Found::Cache(header)))) => Ok(Some(header.size)),
        Ok(_) | Err(Failure::Machine(_)) => Ok(None),
        Err(Failure::Setting(error)) => Err(error),
    }
}

/// Opens an existing file for reading only, since it may be anything, such as a checkpoint.
fn inspect(path: &Path) -> Result<Option<(File, Found)>, Failure> {
    match path.metadata() {
        Ok(metadata) if metadata.is_file() => {}
        Ok(_) => return Err(wrong_setting(path, "which is not a regular file; give the name of a file")),
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            if path.file_name().is_none() || !folder.is_none_or(Path::is_dir) {
                return Err(wrong_setting(path, "expected a file in a folder that exists"));
            }
            return Ok(None);
        }
        Err(cause) => return Err(cause.into()),
    }
    let file = open_private_file(path, false)?;
    let found = identify(path, &file)?;
    Ok(Some((file, found)))
}

fn identify(path: &Path, file: &File) -> Result<Found, Failure> {
    let mut start = [0; BLOCK];
    let len = read_at(file, &mut start, 0)?;
    match Header::parse(&start[..len]) {
        Found::NotACache => Err(wrong_setting(
            path,
            "which is not a disk cache of Understage's and is left as it is; give another name, or delete it",
        )),
        Found::OtherVersion(version) => {
            Err(Failure::Machine(format!("its format has version {version}, expected at most {VERSION}")))
        }
        found => Ok(found),
    }
}

impl CacheFile {
    /// Opens the cache for these tables, or makes it. It is `None`, with a warning, if the machine does not allow
    /// that.
    pub fn open(
        path: &Path,
        (layout, size): (Layout, u64),
        evidence: &Evidence,
        storage: Arc<dyn Storage>,
        direct_io: DirectIo,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let name = path.display();
        let (file, header, is_writable) =
            match open_with_header(path, &Wanted { layout, size, evidence }, warnings) {
                Ok(opened) => opened,
                Err(Failure::Setting(error)) => return Err(error),
                Err(Failure::Machine(cause)) => {
                    warnings.push(format!("the disk cache {name} is not used: {cause}"));
                    return Ok(None);
                }
            };
        let direct = if direct_io == DirectIo::Off { Ok(1) } else { storage.make_direct(&file, BLOCK) };
        let alignment = match direct {
            Ok(alignment) => alignment,
            Err(cause) if direct_io == DirectIo::Required => {
                let refusal = error!(DirectIo, "direct I/O fails on {name}: {cause}; io.direct requires it");
                return Err(refusal.at(path).caused_by(&cause));
            }
            Err(cause) => {
                warnings.push(format!(
                    "direct I/O fails on {name}: {cause}; using the page cache for it instead"
                ));
                1
            }
        };
        Ok(Some(Self { path: path.to_owned(), file, alignment, header, is_writable, storage }))
    }

    /// What its records' checksums cover.
    pub fn fingerprint(&self) -> Fingerprint {
        self.header.fingerprint
    }

    /// Reads whole blocks. What lies past the file's end is zeros.
    pub(super) fn read(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        let len = self.storage.read_up_to(&self.file, out, offset)?;
        out[len..].fill(0);
        Ok(())
    }

    pub(super) fn write(&self, blocks: &[u8], offset: u64) -> io::Result<()> {
        self.storage.write_all_at(&self.file, blocks, offset)
    }
}

/// The cache that an engine asks for.
struct Wanted<'a> {
    layout: Layout,
    size: u64,
    evidence: &'a Evidence,
}

/// What is to become of the file.
struct Update {
    header: Header,
    kept_segments: usize,
    /// Why a cache's records are lost, if they are.
    loss: Option<&'static str>,
}

impl Wanted<'_> {
    /// Records are given up only if nothing can use them any more, or for a size that the user has asked for.
    fn update_of(&self, path: &Path, found: Found) -> Result<Update, Failure> {
        let Self { layout, size, evidence } = *self;
        let header = Header { layout, size, fingerprint: evidence.fingerprint, evidence: Some(*evidence) };
        let afresh = |loss| Ok(Update { header, kept_segments: 0, loss });
        let old = match found {
            Found::Cache(old) => old,
            Found::DamagedCache => return afresh(Some("its header is damaged")),
            Found::Empty | Found::OtherVersion(_) | Found::NotACache => return afresh(None),
        };
        match old.evidence {
            None if old.fingerprint == evidence.fingerprint => {}
            Some(before) if evidence.shows_same_rows(&before) => {}
            Some(before) if before.files == evidence.files => {
                return afresh(Some("the checkpoint may have been edited since it was filled"));
            }
            _ => {
                let fault =
                    "which was filled from other files and is left as it is; give another name, or delete it";
                return Err(wrong_setting(path, fault));
            }
        }
        if old.layout.record_bytes != layout.record_bytes {
            return Err(Failure::Machine(
                "it was filled with other groups of rows; give another name".into(),
            ));
        }
        if old.layout.segment_records != layout.segment_records {
            return afresh(Some("its size has changed"));
        }
        let kept_segments = old.layout.segments.min(layout.segments);
        Ok(Update { header: Header { fingerprint: old.fingerprint, ..header }, kept_segments, loss: None })
    }
}

/// Returns the file, its header, and whether it can be written.
fn open_with_header(
    path: &Path,
    wanted: &Wanted<'_>,
    warnings: &mut Vec<String>,
) -> Result<(File, Header, bool), Failure> {
    let existing = inspect(path)?;
    let name = path.display();
    let file = match (open_private_file(path, true), existing) {
        (Ok(file), _) => file,
        (Err(cause), Some((file, found))) => {
            let Update { header, kept_segments: 1.., .. } = wanted.update_of(path, found)? else {
                return Err(cause.into());
            };
            warnings.push(format!("the disk cache {name} is only read, and learns nothing: {cause}"));
            return Ok((file, header, false));
        }
        (Err(cause), None) => return Err(cause.into()),
    };
    for _ in 0..LOCK_ATTEMPTS {
        let lock = WriteLock::try_new(&file);
        // Another process may have written the header by now, or the path may lead to another file.
        let found = identify(path, &file)?;
        let update = wanted.update_of(path, found)?;
        if found != Found::Cache(update.header) {
            if lock.is_none() {
                std::thread::sleep(LOCK_RETRY);
                continue;
            }
            apply(&file, found, &update, wanted.evidence)?;
            warnings.extend(update.loss.map(|why| format!("the disk cache {name} starts afresh: {why}")));
        }
        drop(lock);
        return Ok((file, update.header, true));
    }
    Err(Failure::Machine("another process keeps it locked".into()))
}

fn apply(mut file: &File, found: Found, update: &Update, evidence: &Evidence) -> io::Result<()> {
    let Update { header, kept_segments, .. } = *update;
    let mut front = [0; FRONT_BYTES];
    header.write(evidence, &mut front[..BLOCK]);
    file.rewind()?;
    if kept_segments > 0 && matches!(found, Found::Cache(old) if old.layout == header.layout) {
        // The journal and the counts of uses still hold.
        file.write_all(&front[..BLOCK])?;
    } else {
        // The header comes first, so that the file is never longer than 0 bytes without being known as ours.
        file.write_all(&front)?;
        file.set_len(header.layout.segment_offset(kept_segments).min(file.metadata()?.len()))?;
    }
    file.sync_data()
}
