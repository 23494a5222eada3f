//! An engine's counters and timings.

use std::ffi::c_char;

use understage::Histogram;

use crate::engine::understage_engine;
use crate::pointer::item;
use crate::status::understage_status;
use crate::tagged::{report, tagged};

/// Totals since an engine opened.
#[repr(C)]
pub struct understage_stats {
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

/// Reads the engine's counters. This costs a few atomic loads, and holds up no request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_stats(
    engine: *const understage_engine,
    stats: *mut understage_stats,
) -> understage_status {
    let describe = |handle: &understage_engine| {
        let stats = handle.engine.stats();
        Ok(understage_stats {
            struct_size: 0,
            reads: stats.reads,
            bytes_read: stats.bytes_read,
            keep_alive_reads: stats.keep_alive_reads,
            rows_from_cache: stats.rows_from_cache,
            expert_requests: stats.expert_requests,
            expert_misses: stats.expert_misses,
            expert_staging_hits: stats.expert_staging_hits,
            experts_read: stats.experts_read,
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
