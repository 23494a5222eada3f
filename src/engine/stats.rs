//! What an engine has done since it opened.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytesize::ByteSize;
use derive_more::{Add, Sum};

use super::Engine;
use crate::disk_cache::CacheCounters;

/// Totals since an engine opened. Those of several engines can be added, and are displayed as a short summary.
#[derive(Debug, Clone, Copy, Default, PartialEq, Add, Sum, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// Reads issued, after merging. Reading tables into memory at the start does not count.
    pub reads: u64,
    /// Bytes that those reads asked for, with their alignment padding.
    pub bytes_read: u64,
    /// Reads for `io.keep_alive_ms`, which are not among the others.
    pub keep_alive_reads: u64,
    /// Rows that were found in the cache. Repeats within a batch count once.
    pub rows_from_cache: u64,
    /// Experts acquired. Repeats within one acquire count once.
    pub expert_requests: u64,
    /// Those that were neither in a slot nor on their way to one.
    pub expert_misses: u64,
    /// Misses that needed no read of their own, thanks to a hint or to the host cache.
    pub expert_staging_hits: u64,
    /// Experts whose reading began, for a miss or for a hint.
    pub experts_read: u64,
    /// The bytes of rows and experts that were fetched. The rest of `bytes_read` is padding, gaps between merged
    /// rows, and reads for requests that failed or were cancelled.
    pub useful_bytes: u64,
    /// Reads that failed for good.
    pub read_errors: u64,
    /// Times that a read was issued again after an error that may pass, such as `EAGAIN`.
    pub read_retries: u64,
    /// Files that refused a direct read after the engine had opened, and are now read through the page cache.
    pub direct_io_fallbacks: u64,
    /// Requests that ended in an error. Those that were refused, or cancelled, do not count.
    pub failed_requests: u64,
    /// Nanoseconds that callers spent waiting for rows, summed over the threads: in blocking calls, and in waits
    /// for a request that was running.
    pub row_stall_ns: u64,
    /// The same for experts, waves included.
    pub expert_stall_ns: u64,
    /// Entries that left the row cache. An entry is the rows of one n-gram, or one row that was asked for by id.
    pub row_evictions: u64,
    /// Experts that lost their slot to an acquire that succeeded.
    pub expert_evictions: u64,
    /// Entries of the row cache that a hint read, and a request then used.
    pub row_hints_used: u64,
    /// Those that were evicted unused, or that a request had read for itself meanwhile.
    pub row_hints_wasted: u64,
    /// Experts that a hint read, and an acquire then used. Waves hint their next experts when slots are short.
    pub expert_hints_used: u64,
    /// Those that left staging or a spare slot unused.
    pub expert_hints_wasted: u64,
    /// Hints that were dropped at the call, because too many were waiting or there is no row cache.
    pub hints_dropped: u64,
    /// Rows that were read from the disk cache. Its reads are among `reads`.
    pub rows_from_disk_cache: u64,
    /// Its records that were damaged, replaced or unreadable. Their rows were read from the table.
    pub disk_cache_bad_records: u64,
    /// Bytes written to it.
    pub disk_cache_bytes_written: u64,
    /// N-grams that it would have kept, had it been able to write them in time.
    pub disk_cache_dropped: u64,
    /// The part of `bytes_read` that came from mirrors.
    pub mirror_bytes_read: u64,
    /// Files that failed or changed, and whose other copies are read instead. One may be the checkpoint's own.
    pub mirrors_dropped: u64,
    /// Under llama.cpp: the pairs of a token and one of its experts that a GPU computed.
    pub device_expert_pairs: u64,
    /// Those that the CPU computed.
    pub host_expert_pairs: u64,
    /// Under llama.cpp: experts that were copied to a GPU, for a prompt or to stay there.
    pub expert_uploads: u64,
    /// Experts that a router chose, and that `prefer_resident` replaced with ones in memory.
    pub expert_replacements: u64,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.expert_requests > 0 {
            let hits = self.expert_requests.saturating_sub(self.expert_misses);
            write!(f, "{hits} of {} experts were in memory; ", self.expert_requests)?;
        }
        if self.device_expert_pairs > 0 {
            let share = 100 * self.device_expert_pairs / (self.device_expert_pairs + self.host_expert_pairs);
            write!(f, "the GPU did {share}% of their work; ")?;
        }
        let counts = [
            (self.expert_replacements, "were replaced with resident ones"),
            (self.rows_from_cache, "rows came from the cache"),
            (self.rows_from_disk_cache, "rows came from the disk cache"),
            (self.read_retries, "reads were retried"),
            (self.read_errors, "reads failed"),
            (self.direct_io_fallbacks, "file(s) fell back from direct I/O"),
            (self.mirrors_dropped, "mirrored file(s) were dropped"),
        ];
        for (count, what) in counts.into_iter().filter(|&(count, _)| count > 0) {
            write!(f, "{count} {what}; ")?;
        }
        let stalled = (self.expert_stall_ns + self.row_stall_ns) as f64 / 1e9;
        write!(f, "{} were read", ByteSize(self.bytes_read))?;
        if self.mirror_bytes_read > 0 {
            write!(f, ", {} of them from mirrors", ByteSize(self.mirror_bytes_read))?;
        }
        write!(f, "; stalled for {stalled:.1} s")
    }
}

/// One bank's share of [`Stats::expert_requests`] and [`Stats::expert_misses`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct LayerStats {
    /// The model's number for the layer.
    pub layer: u32,
    /// Whether these are the layer's [chunk experts](crate::Checkpoint::chunk_banks).
    pub chunk_experts: bool,
    /// Experts acquired.
    pub requests: u64,
    /// Those that were neither in a slot nor on their way to one.
    pub misses: u64,
}

impl Engine {
    /// Totals since it opened.
    pub fn stats(&self) -> Stats {
        let counters = &self.shared.counters;
        let of_disk_cache = |counter: fn(&CacheCounters) -> &AtomicU64| {
            self.shared.disk_cache.as_ref().map_or(0, |cache| counter(&cache.counters).load(Relaxed))
        };
        Stats {
            reads: counters.reads.get(),
            bytes_read: counters.bytes_read.get(),
            keep_alive_reads: counters.keep_alive_reads.get(),
            rows_from_cache: counters.rows_from_cache.get(),
            expert_requests: counters.banks.iter().map(|bank| bank.requests.get()).sum(),
            expert_misses: counters.banks.iter().map(|bank| bank.misses.get()).sum(),
            expert_replacements: counters.banks.iter().map(|bank| bank.replacements.get()).sum(),
            expert_staging_hits: counters.expert_staging_hits.get(),
            experts_read: counters.experts_read.get(),
            useful_bytes: counters.useful_bytes.get(),
            read_errors: counters.read_errors.get(),
            read_retries: counters.read_retries.get(),
            direct_io_fallbacks: self.shared.files.late_fallbacks.count.load(Relaxed),
            failed_requests: counters.failed_requests.get(),
            row_stall_ns: counters.row_stall_ns.get(),
            expert_stall_ns: counters.expert_stall_ns.get(),
            row_evictions: counters.row_evictions.get(),
            expert_evictions: counters.expert_evictions.get(),
            row_hints_used: counters.row_hints_used.get(),
            row_hints_wasted: counters.row_hints_wasted.get(),
            expert_hints_used: counters.expert_hints_used.get(),
            expert_hints_wasted: counters.expert_hints_wasted.get(),
            hints_dropped: counters.hints_dropped.get(),
            rows_from_disk_cache: of_disk_cache(|counters| &counters.rows_found),
            disk_cache_bad_records: of_disk_cache(|counters| &counters.bad_records),
            disk_cache_bytes_written: of_disk_cache(|counters| &counters.bytes_written),
            disk_cache_dropped: of_disk_cache(|counters| &counters.dropped),
            mirror_bytes_read: counters.mirror_bytes_read.get(),
            mirrors_dropped: self.shared.files.drops.count.load(Relaxed),
            ..Stats::default()
        }
    }

    /// Totals for each of the checkpoint's expert banks, and then for each of its chunk banks.
    pub fn layer_stats(&self) -> Vec<LayerStats> {
        let routed = self.checkpoint().expert_banks().len();
        let banks = self.checkpoint().banks().iter().zip(&self.shared.counters.banks).enumerate();
        banks
            .map(|(index, (bank, counters))| LayerStats {
                layer: bank.layer(),
                chunk_experts: index >= routed,
                requests: counters.requests.get(),
                misses: counters.misses.get(),
            })
            .collect()
    }
}
