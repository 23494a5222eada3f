//! Opens the disk cache, and hands its parts to those who use them.

use std::sync::{Arc, Mutex};

use super::Platform;
use super::allocator::Allocator;
use super::plan::DiskCachePlan;
use crate::actor::{CacheIndex, CacheRecords};
use crate::checkpoint::Checkpoint;
use crate::disk_cache::{BLOCK, CacheCounters, CacheFile, Evidence, Store, Writer};
use crate::error::{Error, Result};
use crate::io::Files;
use crate::memory::Buffer;
use crate::runtime::CacheThread;
use crate::runtime::scheduler::Wakeup;

pub(super) struct OpenedCache {
    /// For all the actors.
    pub records: CacheRecords,
    /// For the deduper.
    pub index: CacheIndex,
    pub writer: UnstartedWriter,
}

pub(super) struct UnstartedWriter {
    writer: Writer,
    wakeup: Arc<dyn Wakeup>,
}

impl UnstartedWriter {
    pub fn start(self, platform: &Platform) -> Result<CacheThread> {
        let Platform { scheduler, clock, timeouts, .. } = platform;
        CacheThread::start(self.writer, self.wakeup, &**scheduler, clock.clone(), timeouts.disk)
    }
}

/// Adds the cache's file to `files`. It is `None` if the engine is to go without, and then a warning says why,
/// unless none was asked for.
pub(super) fn open(
    plan: Option<&DiskCachePlan>,
    checkpoint: &Checkpoint,
    files: &mut Files,
    allocator: &mut Allocator<'_>,
    platform: &Platform,
) -> Result<Option<OpenedCache>> {
    let config = allocator.config;
    let Some(DiskCachePlan { path, size, layout, group_rows }) = plan else {
        let unused = config.rows.disk_cache.as_ref().map(|path| {
            format!(
                "the disk cache {} is not used: no table is served whose n-grams have several rows",
                path.display()
            )
        });
        allocator.warnings.extend(unused);
        return Ok(None);
    };
    // The memory comes first, so that a failure to allocate it leaves the file alone.
    let store = Store::new(*layout, Buffer::from_pages(allocator.row_pages(Store::bytes(*layout))?, None));
    let scratch = Buffer::from_pages(allocator.pages(layout.segment_bytes())?, None);

    let evidence = Evidence::new(checkpoint, |file| files.sample(file));
    let storage = platform.storage.clone();
    let opened =
        CacheFile::open(path, (*layout, *size), &evidence, storage, config.io.direct, allocator.warnings)?;
    let Some(file) = opened else { return Ok(None) };
    let fingerprint = file.fingerprint();
    let descriptor = file.file.try_clone().map_err(|cause| Error::cannot("open", path, &cause))?;
    let alignment = match file.alignment {
        1 => 1,
        direct => direct.max(BLOCK.min(config.io.min_read as usize)),
    };
    files.add_disk_cache(path, descriptor, alignment);

    let store = Arc::new(Mutex::new(store));
    let counters = Arc::<CacheCounters>::default();
    let writer = Writer::load(
        file,
        store.clone(),
        counters.clone(),
        scratch,
        platform.clock.now(),
        allocator.warnings,
    );
    let wakeup: Arc<dyn Wakeup> = platform.scheduler.wakeup()?.into();
    let of_writer = wakeup.clone();
    Ok(Some(OpenedCache {
        records: CacheRecords { layout: *layout, fingerprint, group_rows: group_rows.clone(), counters },
        index: CacheIndex::new(store, Box::new(move || of_writer.wake())),
        writer: UnstartedWriter { writer, wakeup },
    }))
}
