//! Takes the queued records to the file, a segment at a time, and learns what other processes have written.
//!
//! A segment's surviving records keep their places. A write that is torn, or that overlaps a read, therefore
//! leaves them whole.
//!
//! It writes when a segment's worth is waiting, after 30 s, and when the engine closes. It first waits until no
//! decode step has read for 2 ms, unless three quarters of its queue are taken.
//!
//! Several processes may share the file, if they give it the same checkpoint and size. They take turns under a file
//! lock, and each learns the others' records whenever it writes. Each counts its own uses, and the counts that were
//! saved last are the ones that stay. A process that finds the file resized, or started afresh, stops writing.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::file::{LOCK_ATTEMPTS, LOCK_RETRY, WriteLock};
use super::format::{Found, Header, Journal};
use super::layout::{BLOCK, FRONT_BYTES, KEY_BYTES};
use super::{CacheCounters, CacheFile, Layout, Store};
use crate::lock::lock;
use crate::memory::Buffer;

/// An engine writes at most this many times the cache's size, and this much more for each second that it is open.
const WRITES_PER_SIZE: u64 = 4;
const WRITE_BYTES_PER_SECOND: u64 = 1 << 20;
/// Records that do not fill a segment are written after this long.
const MAX_QUEUE_TIME: Duration = Duration::from_secs(30);
/// A write waits until no decode step has read for this long, unless the queue is nearly full.
const QUIET_TIME: Duration = Duration::from_millis(2);
/// The counts of uses are saved with the first write after this long, and when the engine closes.
const USAGE_INTERVAL: Duration = Duration::from_secs(600);
const LONG_RETRY: Duration = Duration::from_secs(1);
/// It lets go of the store after this many records, because the deduper may be waiting for it.
const RECORDS_PER_LOCK: usize = 32;

pub(crate) struct Writer {
    file: Arc<CacheFile>,
    layout: Layout,
    store: Arc<Mutex<Store>>,
    counters: Arc<CacheCounters>,
    /// The bytes of one segment, which everything passes through.
    scratch: Buffer,
    /// As it was when the store last agreed with the file.
    journal: Journal,
    opened: Instant,
    usage_saved: Instant,
    /// Since when the queue has not been empty.
    waiting_since: Option<Instant>,
    decode_reads_seen: u64,
    failed_locks: u32,
    has_stopped: bool,
}

impl Writer {
    /// Fills an empty store from the file. `scratch` is aligned to a block, and has a segment's bytes.
    pub fn load(
        file: CacheFile,
        store: Arc<Mutex<Store>>,
        counters: Arc<CacheCounters>,
        scratch: Buffer,
        now: Instant,
        warnings: &mut Vec<String>,
    ) -> Self {
        let mut writer = Self {
            layout: file.header.layout,
            has_stopped: !file.is_writable,
            file: Arc::new(file),
            store,
            counters,
            scratch,
            journal: Journal(Box::new([0; BLOCK])),
            opened: now,
            usage_saved: now,
            waiting_since: None,
            decode_reads_seen: 0,
            failed_locks: 0,
        };
        if let Err(cause) = writer.read_everything() {
            warnings.push(writer.stop(&cause));
        }
        if writer.has_stopped {
            lock(&writer.store).stop_accepting();
        }
        writer
    }

    fn read_everything(&mut self) -> io::Result<()> {
        // The journal comes first, so that a segment which is written meanwhile is read again later.
        self.journal = self.read_front()?.1;
        (0..self.layout.segments).try_for_each(|segment| self.read_directory(segment))?;
        for start in (0..self.layout.usage_bytes()).step_by(self.scratch.len()) {
            let len = self.scratch.len().min(self.layout.usage_bytes() - start);
            let piece = &mut self.scratch.host_mut()[..len];
            self.file.read(piece, self.layout.usage_offset() + start as u64)?;
            lock(&self.store).usage_mut()[start..][..len].copy_from_slice(piece);
        }
        Ok(())
    }

    /// Does a bounded piece of work, and says how long to wait before the next. `None` is until records are queued
    /// or, if the engine `is_closing`, for good.
    pub fn step(&mut self, now: Instant, is_closing: bool) -> Option<Duration> {
        let queued = lock(&self.store).queued();
        if self.has_stopped || (queued == 0 && !is_closing) {
            self.waiting_since = None;
            return None;
        }
        if !is_closing && let Some(wait) = self.reason_to_wait(queued, now) {
            return Some(wait);
        }
        if !self.is_within_cap(self.layout.segment_bytes() + BLOCK + self.layout.usage_bytes(), now) {
            return self.retry_later(is_closing);
        }
        let file = self.file.clone();
        let Some(_lock) = WriteLock::try_new(&file.file) else {
            self.failed_locks = self.failed_locks.saturating_add(1);
            return if self.failed_locks < LOCK_ATTEMPTS {
                Some(LOCK_RETRY)
            } else {
                self.retry_later(is_closing)
            };
        };
        self.failed_locks = 0;
        let is_last = is_closing && queued == 0;
        if let Err(cause) = self.write_some(now, is_last) {
            let warning = self.stop(&cause);
            tracing::warn!("{warning}");
        }
        (!is_last).then_some(Duration::ZERO)
    }

    fn reason_to_wait(&mut self, queued: usize, now: Instant) -> Option<Duration> {
        let due = *self.waiting_since.get_or_insert(now) + MAX_QUEUE_TIME;
        if queued < self.layout.segment_records && now < due {
            return Some(due - now);
        }
        let decode_reads = self.counters.decode_reads.load(Relaxed);
        let is_decoding = std::mem::replace(&mut self.decode_reads_seen, decode_reads) != decode_reads;
        (is_decoding && queued < self.layout.queue_capacity() * 3 / 4).then_some(QUIET_TIME)
    }

    /// Whether this many more bytes may be written now.
    fn is_within_cap(&self, bytes: usize, now: Instant) -> bool {
        let cap =
            WRITES_PER_SIZE * self.file.header.size + WRITE_BYTES_PER_SECOND * (now - self.opened).as_secs();
        self.counters.bytes_written.load(Relaxed) + bytes as u64 <= cap
    }

    fn retry_later(&mut self, is_closing: bool) -> Option<Duration> {
        if is_closing {
            self.drop_queue();
        }
        (!is_closing).then_some(LONG_RETRY)
    }

    /// Returns the warning to give.
    fn stop(&mut self, cause: &io::Error) -> String {
        self.drop_queue();
        format!("the disk cache {} learns nothing more: {cause}", self.file.path.display())
    }

    fn drop_queue(&mut self) {
        self.has_stopped = true;
        let mut store = lock(&self.store);
        self.counters.dropped.fetch_add(store.queued() as u64, Relaxed);
        store.stop_accepting();
    }

    /// The file is locked.
    fn write_some(&mut self, now: Instant, is_last: bool) -> io::Result<()> {
        self.catch_up()?;
        self.write_segment()?;
        while self.is_within_cap(self.layout.directory_bytes() + self.layout.usage_bytes(), now)
            && let Some(segment) = self.take_outdated()
        {
            self.fill_directory(segment);
            self.write(self.layout.directory_bytes(), self.layout.segment_offset(segment))?;
        }
        if (is_last || now >= self.usage_saved + USAGE_INTERVAL) && lock(&self.store).take_has_new_usage() {
            self.usage_saved = now;
            self.write_usage()?;
        }
        Ok(())
    }

    fn take_outdated(&self) -> Option<usize> {
        lock(&self.store).outdated.pop_first()
    }

    fn read_front(&mut self) -> io::Result<(Found, Journal)> {
        let front = &mut self.scratch.host_mut()[..FRONT_BYTES];
        self.file.read(front, 0)?;
        let [header, journal] = front.as_chunks::<BLOCK>().0 else { unreachable!("it is two blocks") };
        Ok((Header::parse(header), Journal(Box::new(*journal))))
    }

    /// Reads the directories that other processes have written.
    fn catch_up(&mut self) -> io::Result<()> {
        let (header, journal) = self.read_front()?;
        // Another process may have brought the evidence up to date.
        let own = self.file.header;
        if !matches!(header, Found::Cache(found) if Header { evidence: own.evidence, ..found } == own) {
            return Err(io::Error::other("another process has resized it, or started it afresh"));
        }
        let segments = self.layout.segments;
        let written = journal.written_since(self.journal.writes()).unwrap_or_else(|| (0..segments).collect());
        for segment in written.into_iter().filter(|&segment| segment < segments) {
            self.read_directory(segment)?;
        }
        lock(&self.store).hand = journal.hand() % segments;
        self.journal = journal;
        Ok(())
    }

    fn read_directory(&mut self, segment: usize) -> io::Result<()> {
        let directory = &mut self.scratch.host_mut()[..self.layout.directory_bytes()];
        self.file.read(directory, self.layout.segment_offset(segment))?;
        let entries = self.layout.places_of(segment).zip(directory.as_chunks().0);
        in_turns(&self.store, entries, |store, (place, key)| store.adopt(place, u64::from_le_bytes(*key)));
        Ok(())
    }

    /// Writes as many queued records as one segment takes.
    fn write_segment(&mut self) -> io::Result<()> {
        let layout = self.layout;
        let queued = {
            let mut store = lock(&self.store);
            while store.queued() > 0 && store.queued_record(0).is_none() {
                store.pop_queue(1);
            }
            store.queued()
        };
        if queued == 0 {
            return Ok(());
        }
        let places = loop {
            if let Some(places) = lock(&self.store).choose_places() {
                break places;
            }
        };
        let segment = layout.segment_of(places[0]);
        let offset = layout.segment_offset(segment);
        if lock(&self.store).has_records_in(segment) {
            self.file.read(self.scratch.host_mut(), offset)?;
        } else {
            self.scratch.host_mut().fill(0);
        }

        // Each with its place. The queue's first `taken` positions are done with afterwards.
        let mut new_keys = Vec::new();
        let mut taken = 0;
        let scratch = self.scratch.host_mut();
        in_turns(&self.store, 0..queued, |store, position| {
            let Some(&place) = places.get(new_keys.len()) else { return };
            taken += 1;
            if let Some((key, record)) = store.queued_record(position) {
                scratch[layout.record_in_segment(place)].copy_from_slice(record);
                store.free_place(place);
                new_keys.push((place, key));
            }
        });
        self.fill_directory(segment);
        let directory = &mut self.scratch.host_mut().as_chunks_mut().0[..layout.segment_records];
        for &(place, key) in &new_keys {
            directory[place % layout.segment_records] = key.to_le_bytes();
        }
        let last = directory.iter().rposition(|key| *key != [0; KEY_BYTES]).expect("it has a new record");
        self.write(layout.record_in_segment(last).end.next_multiple_of(BLOCK), offset)?;

        in_turns(&self.store, new_keys.into_iter(), |store, (place, key)| store.move_to(place, key, 0));
        let hand = {
            let mut store = lock(&self.store);
            store.pop_queue(taken);
            store.hand
        };
        if taken == queued {
            self.waiting_since = None;
        }
        self.journal.add(segment, hand);
        self.scratch.host_mut()[..BLOCK].copy_from_slice(&*self.journal.0);
        self.write(BLOCK, BLOCK as u64)
    }

    /// Puts a segment's keys at the start of the scratch memory.
    fn fill_directory(&mut self, segment: usize) {
        let directory = &mut self.scratch.host_mut()[..self.layout.directory_bytes()];
        directory.fill(0);
        let store = lock(&self.store);
        for (place, entry) in self.layout.places_of(segment).zip(directory.as_chunks_mut().0) {
            *entry = store.key_at(place).to_le_bytes();
        }
    }

    fn write_usage(&mut self) -> io::Result<()> {
        for start in (0..self.layout.usage_bytes()).step_by(self.scratch.len()) {
            let len = self.scratch.len().min(self.layout.usage_bytes() - start);
            self.scratch.host_mut()[..len].copy_from_slice(&lock(&self.store).usage_mut()[start..][..len]);
            self.write(len, self.layout.usage_offset() + start as u64)?;
        }
        Ok(())
    }

    /// Writes the first `len` bytes of the scratch memory.
    fn write(&self, len: usize, offset: u64) -> io::Result<()> {
        self.file.write(&self.scratch.host()[..len], offset)?;
        self.counters.bytes_written.fetch_add(len as u64, Relaxed);
        Ok(())
    }
}

/// Does something for each item with the store locked, but only for a few items at a time.
fn in_turns<T>(store: &Mutex<Store>, items: impl Iterator<Item = T>, mut action: impl FnMut(&mut Store, T)) {
    let mut items = items.peekable();
    while items.peek().is_some() {
        let mut store = lock(store);
        items.by_ref().take(RECORDS_PER_LOCK).for_each(|item| action(&mut store, item));
    }
}
