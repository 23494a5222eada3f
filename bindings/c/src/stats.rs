//! An engine's counters and timings.

use std::ffi::c_char;

use understage::Histogram;

use crate::engine::understage_engine;
use crate::pointer::item;
use crate::status::{Failure, understage_status};
use crate::tagged::{report, tagged};

/// Totals since an engine opened.
#[repr(C)]
#[derive(serde::Deserialize)]
pub struct understage_stats {
    #[serde(skip)]
    pub struct_size: usize,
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
    /// Those that left staging unused.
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
}

/// One bank's share of `expert_requests` and `expert_misses`.
#[repr(C)]
pub struct understage_layer_stats {
    pub struct_size: usize,
    /// The model's number for the layer.
    pub layer: u32,
    /// 1 if these are the layer's chunk experts.
    pub chunk_experts: u32,
    pub requests: u64,
    pub misses: u64,
}

/// A summary of durations, to within 1%.
#[repr(C)]
pub struct understage_durations {
    pub count: u64,
    pub mean_ns: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
}

/// One actor's times since the engine opened. A sample is a batch, an acquire or an expert.
#[repr(C)]
pub struct understage_stage_profile {
    pub struct_size: usize,
    /// How long work waited for it.
    pub wait: understage_durations,
    /// How long the work then took.
    pub service: understage_durations,
    /// Its name in a pipeline file.
    pub actor: *const c_char,
}

tagged!(understage_stats, experts_read);
tagged!(understage_layer_stats, misses);
tagged!(understage_stage_profile, actor);

fn summary(samples: &Histogram) -> understage_durations {
    let [p50_ns, p99_ns, max_ns] =
        [0.5, 0.99, 1.0].map(|fraction| samples.quantile(fraction).as_nanos() as u64);
    understage_durations {
        count: samples.count(),
        mean_ns: samples.mean().as_nanos() as u64,
        p50_ns,
        p99_ns,
        max_ns,
    }
}

/// Reads the engine's counters. This takes microseconds, and holds up no request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_stats(
    engine: *const understage_engine,
    stats: *mut understage_stats,
) -> understage_status {
    let describe = |handle: &understage_engine| {
        // The two structs' fields have the same names.
        serde_json::from_value(serde_json::json!(handle.engine.stats()))
            .map_err(|cause| Failure::new(understage_status::UNDERSTAGE_ERROR_INTERNAL, cause))
    };
    // SAFETY: the header's rules for pointers.
    unsafe { report(engine, "engine", stats, "stats", describe) }
}

/// `bank` counts as in understage_checkpoint_bank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_layer_stats(
    engine: *const understage_engine,
    bank: usize,
    stats: *mut understage_layer_stats,
) -> understage_status {
    let describe = |handle: &understage_engine| {
        item(&handle.engine.layer_stats(), bank, "bank").map(|stats| understage_layer_stats {
            struct_size: 0,
            layer: stats.layer,
            chunk_experts: stats.chunk_experts.into(),
            requests: stats.requests,
            misses: stats.misses,
        })
    };
    // SAFETY: the header's rules for pointers.
    unsafe { report(engine, "engine", stats, "stats", describe) }
}

/// `stage` is below the engine's `stage_count`. This copies histograms, so keep it out of a decode step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_profile(
    engine: *const understage_engine,
    stage: usize,
    profile: *mut understage_stage_profile,
) -> understage_status {
    let describe = |handle: &understage_engine| {
        item(&handle.engine.profile(), stage, "stage").map(|stage| understage_stage_profile {
            struct_size: 0,
            wait: summary(&stage.wait),
            service: summary(&stage.service),
            actor: handle.strings.keep(stage.actor),
        })
    };
    // SAFETY: the header's rules for pointers.
    unsafe { report(engine, "engine", profile, "profile", describe) }
}
