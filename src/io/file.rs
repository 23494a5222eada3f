//! The files that an engine reads, each with its drive and the alignment that its reads need.
//!
//! Each file is opened with `O_DIRECT`, and a real read finds its alignment. Unless the kernel reports one, that
//! probe starts at 512 bytes on ext4 and XFS, and elsewhere at the block size, up to a page, because btrfs serves a
//! finer read through the page cache and reports success.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use super::descriptor::{Descriptor, FdBudget, Handle};
use super::mirror::DriveName;
use super::{DirectFile, Mirror, Storage};
use crate::checkpoint::{Checkpoint, FileWatch, SourceFile};
use crate::config::DirectIo;
use crate::error::{Error, Result, error};
use crate::sys::errno::is_direct_io_refusal;
use crate::sys::file::{Access, FileStatus, disable_direct_io};
use crate::sys::file_events::FileEvents;

/// Buffers start on a multiple of this, whatever the files need.
const MEMORY_ALIGNMENT: usize = 4096;

/// A bit for each drive. Where there are more drives than bits, some share a queue.
pub(crate) type DriveSet = u8;

pub(crate) struct DataFile {
    pub(super) path: PathBuf,
    /// Below [`Files::drives`].
    pub drive: usize,
    access: Access,
    /// Offsets and lengths of reads are multiples of this. It is 1 for buffered reads.
    pub alignment: usize,
    /// Whether the page cache may stand in when a direct read is refused.
    may_fall_back: bool,
    has_fallen_back: AtomicBool,
    late_fallbacks: Arc<Incidents>,
}

/// One of a checkpoint's files or a mirror, which must not change.
struct WatchedFile {
    data: Arc<DataFile>,
    handle: Handle,
    watch: FileWatch,
    /// The indices of its mirrors.
    mirrors: Vec<usize>,
    /// Whether it has failed or changed, so that its other copies are read instead.
    is_dropped: AtomicBool,
}

/// How many files have met one kind of trouble since the engine opened.
#[derive(Default)]
pub(crate) struct Incidents {
    pub count: AtomicU64,
    pub first_warning: OnceLock<String>,
}

impl Incidents {
    fn add(&self, warning: String) {
        tracing::warn!("{warning}");
        self.first_warning.get_or_init(|| warning);
        self.count.fetch_add(1, Relaxed);
    }
}

/// A file with a descriptor to read it through.
#[derive(Clone)]
pub(crate) struct OpenFile {
    pub(super) data: Arc<DataFile>,
    pub(super) descriptor: Arc<Descriptor>,
}

impl OpenFile {
    /// Some file systems pass the probe and refuse a later direct read. This turns direct I/O off if
    /// `cause` is such a refusal and that is allowed, and says whether it did.
    pub(super) fn fall_back(&self, cause: &io::Error) -> bool {
        if !self.data.may_fall_back || !is_direct_io_refusal(cause) {
            return false;
        }
        if disable_direct_io(&self.descriptor.file).is_err() {
            return false;
        }
        let had_fallen_back = self.data.has_fallen_back.swap(true, Relaxed);
        if !had_fallen_back {
            let path = self.data.path.display();
            let warning =
                format!("a direct read of {path} failed: {cause}; reading it through the page cache instead");
            self.data.late_fallbacks.add(warning);
        }
        true
    }
}

/// The coarsest alignment of some files' reads.
#[derive(Clone, Copy)]
pub(crate) struct Alignment(pub usize);

impl Alignment {
    /// Staging that is cut at multiples of this suits every file.
    pub fn staging_unit(self) -> usize {
        self.0.max(MEMORY_ALIGNMENT)
    }

    /// Whether a read may go to this address.
    pub fn suits_address(self, address: usize) -> bool {
        address.is_multiple_of(self.0.min(MEMORY_ALIGNMENT))
    }

    /// The staging that holds `len` bytes of a file, even if they start on a sector's last byte.
    pub fn room_for(self, len: usize) -> usize {
        (len + self.0 - 1).next_multiple_of(self.staging_unit())
    }
}

/// The files that an engine reads, under the checkpoint's indices, then the mirrors', and [`Self::DISK_CACHE`].
pub(crate) struct Files {
    open: Vec<Option<WatchedFile>>,
    first_mirror: usize,
    disk_cache: Option<OpenFile>,
    drives: Vec<DriveName>,
    alignment: Alignment,
    budget: FdBudget,
    /// The files that refused a direct read, and are now read through the page cache.
    pub late_fallbacks: Arc<Incidents>,
    /// The files that were dropped in favour of their other copies.
    pub drops: Incidents,
}

impl Files {
    pub const DISK_CACHE: usize = usize::MAX;

    /// Opens the files whose indices are in `wanted`, which may repeat. If descriptors are scarce, the
    /// earliest get the permanent ones, so list the files that are read most often first. The `mirrors`
    /// are of wanted files, and must pass a [`Comparison`](super::Comparison) before they are read.
    pub fn open(
        storage: &dyn Storage,
        checkpoint: &Checkpoint,
        wanted: impl Iterator<Item = usize>,
        mirrors: &[Mirror],
        mode: DirectIo,
        events: Option<Arc<FileEvents>>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let originals =
            checkpoint.files().iter().map(|source| (source, DriveName::of_device(source.device())));
        let sources: Vec<_> =
            originals.chain(mirrors.iter().map(|mirror| (&mirror.source, mirror.drive))).collect();
        let first_mirror = checkpoint.files().len();
        let mut files: Vec<Option<WatchedFile>> = sources.iter().map(|_| None).collect();
        let wanted = without_repeats(wanted.chain(first_mirror..files.len()), files.len());
        let mut drives = Vec::new();
        let budget = FdBudget::for_files(wanted.len());
        let may_buffer = mode != DirectIo::Required && !checkpoint.requires_direct_io();
        let late_fallbacks = Arc::<Incidents>::default();
        let mut refusals = Vec::new();
        for (rank, index) in wanted.into_iter().enumerate() {
            let (source, drive) = sources[index];
            let mut direct = None;
            if mode != DirectIo::Off {
                match storage.open_direct(source)? {
                    Ok(opened) => direct = Some(opened),
                    Err(cause) => refusals.push((&source.path, cause)),
                }
            }
            let (file, access, alignment) = match direct {
                Some(DirectFile { file, alignment }) => (file, Access::Direct, alignment),
                None => (source.reopen_buffered()?, Access::Buffered, 1),
            };
            let watch = FileWatch::new(source, &file, events.as_ref())?;
            let handle = if rank < budget.permanent {
                Handle::Permanent(Descriptor::permanent(file))
            } else {
                Handle::Transient(Mutex::default())
            };
            let data = Arc::new(DataFile {
                path: source.path.clone(),
                drive: number_of(drive, &mut drives),
                access,
                alignment,
                may_fall_back: may_buffer && access == Access::Direct,
                has_fallen_back: AtomicBool::new(false),
                late_fallbacks: late_fallbacks.clone(),
            });
            files[index] =
                Some(WatchedFile { data, handle, watch, mirrors: Vec::new(), is_dropped: false.into() });
        }
        for (mirror, index) in mirrors.iter().zip(first_mirror..) {
            let [Some(original), Some(copy)] =
                files.get_disjoint_mut([mirror.original, index]).expect("they differ")
            else {
                unreachable!("a mirror and its original are both wanted");
            };
            original.mirrors.push(index);
            // Reads are planned for the original, and must suit every copy.
            let data = Arc::get_mut(&mut original.data).expect("nothing has been read yet");
            data.alignment = data.alignment.max(copy.data.alignment);
        }
        if let Some((path, cause)) = refusals.first() {
            let refusal = format!("direct I/O fails on {}: {cause}", path.display());
            if !may_buffer {
                let error = error!(
                    DirectIo,
                    "{refusal}. {} requires it: move the checkpoint to a file system that has it, such as ext4 or \
                     XFS, or set io.direct = \"off\" to read through the page cache",
                    if mode == DirectIo::Required { "The setting io.direct" } else { "This model" }
                );
                return Err(error.at(path).caused_by(cause));
            }
            warnings.push(format!(
                "{refusal}; reading {} file(s) through the page cache instead",
                refusals.len()
            ));
        }
        let alignment = Alignment(files.iter().flatten().map(|file| file.data.alignment).max().unwrap_or(1));
        let drops = Incidents::default();
        Ok(Self {
            open: files,
            first_mirror,
            disk_cache: None,
            drives,
            alignment,
            budget,
            late_fallbacks,
            drops,
        })
    }

    /// Makes every direct read whole blocks of at least `bytes`, a power of two.
    pub fn widened_to(mut self, bytes: usize) -> Self {
        for file in self.open.iter_mut().flatten().filter_map(|file| Arc::get_mut(&mut file.data)) {
            if file.alignment > 1 {
                file.alignment = file.alignment.max(bytes);
                self.alignment.0 = self.alignment.0.max(bytes);
            }
        }
        self
    }

    /// With an `alignment` of 1, the descriptor is not open for direct I/O. On a drive that has none of the other
    /// files, it shares the first drive's queue.
    pub fn add_disk_cache(&mut self, path: &Path, file: File, alignment: usize) {
        let drive = FileStatus::of(&file).ok().map(|status| DriveName::of_device(status.device));
        let data = Arc::new(DataFile {
            path: path.to_owned(),
            drive: self.drives.iter().position(|&own| Some(own) == drive).unwrap_or(0) % self.drives(),
            access: if alignment > 1 { Access::Direct } else { Access::Buffered },
            alignment,
            may_fall_back: false,
            has_fallen_back: AtomicBool::new(false),
            late_fallbacks: self.late_fallbacks.clone(),
        });
        self.disk_cache = Some(OpenFile { data, descriptor: Descriptor::permanent(file) });
    }

    pub fn get(&self, index: usize) -> &DataFile {
        match &self.disk_cache {
            Some(cache) if index == Self::DISK_CACHE => &cache.data,
            _ => &self.watched(index).data,
        }
    }

    fn watched(&self, index: usize) -> &WatchedFile {
        self.open[index].as_ref().expect("every served file was opened")
    }

    /// Gets a descriptor for a read. It returns `None` if that needs a transient descriptor and all of those
    /// are in use. One becomes free when a read ends.
    pub fn open_within_budget(&self, index: usize) -> Result<Option<OpenFile>> {
        self.open_for_read(index, !self.budget.is_used_up())
    }

    /// Gets a descriptor for a read, even if that is one more than the budget allows.
    pub fn open_now(&self, index: usize) -> Result<OpenFile> {
        Ok(self.open_for_read(index, true)?.expect("it may open a descriptor"))
    }

    fn open_for_read(&self, index: usize, may_open: bool) -> Result<Option<OpenFile>> {
        if index == Self::DISK_CACHE {
            return Ok(self.disk_cache.clone());
        }
        let WatchedFile { data, handle, watch, .. } = self.watched(index);
        let Some(descriptor) = handle.get(watch, data.access, &self.budget, may_open)? else {
            return Ok(None);
        };
        Ok(Some(OpenFile { data: data.clone(), descriptor }))
    }

    pub fn all_direct(&self) -> bool {
        let of_checkpoint = self.open.iter().flatten().map(|file| &file.data);
        let of_cache = self.disk_cache.iter().map(|file| &file.data);
        of_checkpoint.chain(of_cache).all(|data| data.access == Access::Direct)
    }

    pub fn alignment(&self) -> Alignment {
        self.alignment
    }

    pub fn staging_unit(&self) -> usize {
        self.alignment.staging_unit()
    }

    /// The indices of the checkpoint's files that are open.
    pub fn indices(&self) -> impl Iterator<Item = usize> {
        (0..self.first_mirror).filter(|&index| self.open[index].is_some())
    }

    pub fn mirror_indices(&self) -> Range<usize> {
        self.first_mirror..self.open.len()
    }

    pub fn source(&self, index: usize) -> &SourceFile {
        &self.watched(index).watch.source
    }

    /// How many queues the files are read through. There is at least one.
    pub fn drives(&self) -> usize {
        self.drives.len().clamp(1, DriveSet::BITS as usize)
    }

    /// The drives that have a copy of a file.
    pub fn drives_of(&self, index: usize) -> DriveSet {
        let copies = [index].into_iter().chain(self.mirrors_of(index).iter().copied());
        copies.fold(0, |drives, copy| drives | 1 << self.get(copy).drive)
    }

    fn mirrors_of(&self, index: usize) -> &[usize] {
        if index == Self::DISK_CACHE { &[] } else { &self.watched(index).mirrors }
    }

    /// The indices under which one of the checkpoint's files may be read now.
    pub fn copies_in_use(&self, index: usize) -> impl Iterator<Item = usize> {
        let copies = [index].into_iter().chain(self.mirrors_of(index).iter().copied());
        copies.filter(|&copy| self.is_in_use(copy))
    }

    /// An original that was dropped is read again once it has no mirror left.
    pub fn is_in_use(&self, index: usize) -> bool {
        index == Self::DISK_CACHE
            || !self.watched(index).is_dropped.load(Relaxed)
            || (index < self.first_mirror && !self.has_mirror_in_use(index))
    }

    /// Also if they have all been dropped.
    pub fn has_mirrors(&self, index: usize) -> bool {
        !self.mirrors_of(index).is_empty()
    }

    pub fn has_mirror_in_use(&self, index: usize) -> bool {
        self.mirrors_of(index).iter().any(|&mirror| self.is_in_use(mirror))
    }

    /// Stops reading a file that has failed or changed. It returns the error if no other copy can take over.
    pub fn drop_copy(&self, index: usize, cause: Error) -> Result<()> {
        let is_mirror = self.mirror_indices().contains(&index);
        if !is_mirror && !self.has_mirror_in_use(index) {
            return Err(cause);
        }
        if !self.watched(index).is_dropped.swap(true, Relaxed) {
            let result = if is_mirror { "that mirror is dropped" } else { "reading its mirror instead" };
            self.drops.add(format!("{cause}; {result}"));
        }
        Ok(())
    }

    /// For a mirror that did not pass its comparison.
    pub(super) fn refuse_mirror(&self, index: usize) {
        self.watched(index).is_dropped.store(true, Relaxed);
    }

    /// The digest of some samples of a file's contents.
    pub fn sample(&self, index: usize) -> [u8; 32] {
        self.watched(index).watch.sample
    }

    /// Checks that a file still has the same contents.
    pub(super) fn check_contents(&self, index: usize) -> Result<()> {
        let WatchedFile { handle, watch, .. } = self.watched(index);
        match handle {
            Handle::Permanent(descriptor) => watch.check(&descriptor.file),
            Handle::Transient(_) => watch.check_at_path(),
        }
    }

    /// Checks that none of the checkpoint's files has changed in any way since it was opened, on the descriptors
    /// that are read.
    pub fn verify(&self) -> Result<()> {
        self.indices().try_for_each(|index| self.verify_one(index))
    }

    pub(super) fn verify_one(&self, index: usize) -> Result<()> {
        self.source(index).verify(&self.open_now(index)?.descriptor.file)
    }
}

/// The number of a drive's queue. A drive that is not among the `known` ones is added.
fn number_of(drive: DriveName, known: &mut Vec<DriveName>) -> usize {
    let number = known.iter().position(|&other| other == drive).unwrap_or(known.len());
    if number == known.len() {
        known.push(drive);
    }
    number % DriveSet::BITS as usize
}

/// Keeps the first occurrence of each index. All are below `count`.
fn without_repeats(indices: impl Iterator<Item = usize>, count: usize) -> Vec<usize> {
    let mut is_seen = vec![false; count];
    let mut distinct = Vec::new();
    for index in indices {
        if !is_seen[index] {
            is_seen[index] = true;
            distinct.push(index);
        }
    }
    distinct
}
