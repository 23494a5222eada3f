//! The checks that need no file.

use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;
use understage::unstable::lab::io_uring_refusal;
use understage::unstable::lab::machine::{self, GpuFacts};

use super::{Check, read_line, selected};

const DEFAULT_CACHE_MIB: u64 = 256;
const MAX_CACHE_MIB: u64 = 1024;

pub fn io_uring() -> Check {
    let Some(cause) = io_uring_refusal() else {
        return Check::new("io_uring", "works", json!({ "available": true }));
    };
    let fix = match read_line("/proc/sys/kernel/io_uring_disabled").as_deref() {
        Some("1" | "2") => "Allow it with `sysctl kernel.io_uring_disabled=0`.",
        _ => {
            "Use Linux 5.6 or later and, in a container, a seccomp profile that allows the three io_uring calls."
        }
    };
    Check::new("io_uring", format!("not available: {cause}"), json!({ "available": false }))
        .warn(format!("{fix} Until then a pool of threads reads, at more CPU for each row."))
        .set("io.reader = \"pread\"", "io_uring is not available")
}

pub fn locked_memory() -> Check {
    let limit = machine::lockable_bytes();
    let summary = limit.map_or("no limit".to_owned(), |bytes| format!("at most {}", ByteSize(bytes)));
    let check = Check::new("locked_memory", summary, json!({ "limit_bytes": limit }));
    match limit {
        None => check,
        Some(_) => check.note(
            "Only backend \"pinned\" needs more: raise `ulimit -l` to the tables' size, or set memory.lock = false.",
        ),
    }
}

pub fn huge_pages() -> Check {
    const SWITCH: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
    let Some(choices) = read_line(SWITCH) else {
        return Check::unknown("huge_pages", format_args!("{SWITCH} cannot be read"));
    };
    let mode = selected(&choices);
    let check = Check::new("huge_pages", format!("transparent huge pages: {mode}"), json!({ "mode": mode }));
    match mode {
        "never" => check
            .warn(format!("Write `madvise` to {SWITCH}, so that the cache and the slots miss the TLB less.")),
        _ => check,
    }
}

/// A memory figure sizes the row cache itself, and `sizes_row_cache` is then false.
pub fn cgroup(sizes_row_cache: bool) -> Check {
    let Some((bytes, source)) = machine::available_memory() else {
        return Check::unknown("cgroup", "neither /proc/meminfo nor a cgroup says how much memory is free");
    };
    // The standard library's count takes a cgroup's CPU quota into account, and the affinity mask does not.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let permitted = core_affinity::get_core_ids().map_or(cores, |ids| ids.len());
    let summary =
        format!("{} of memory available ({source}); time for {cores} of {permitted} cores", ByteSize(bytes));
    let facts = json!({ "available_bytes": bytes, "limited_by": source, "cores": cores, "permitted_cores": permitted });
    let mut check = Check::new("cgroup", summary, facts);
    let cache_mib = ((bytes / 16) >> 20).min(MAX_CACHE_MIB);
    if sizes_row_cache && cache_mib > DEFAULT_CACHE_MIB {
        check =
            check.set(format!("rows.cache_mib = {cache_mib}"), "a sixteenth of the free memory, up to 1 GiB");
    }
    if bytes >> 20 < 2 * DEFAULT_CACHE_MIB {
        check.warn("The row cache shrinks to fit, so more rows are read again. Raise the memory limit.")
    } else if cores < permitted {
        check.note(
            "A process that uses up its CPU quota is paused, which shows in p99. Prefer a cpuset to a quota.",
        )
    } else {
        check
    }
}

pub fn numa(drive: Option<&Path>, gpu: Option<&GpuFacts>) -> Result<Check> {
    let online = read_line("/sys/devices/system/node/online").unwrap_or_else(|| "0".into());
    let drive_node = drive.and_then(machine::node_of);
    let gpu_node =
        gpu.and_then(|gpu| machine::node_of(&Path::new("/sys/bus/pci/devices").join(&gpu.pci_address)));
    let nearest = gpu_node.or(drive_node);
    let chosen = machine::chosen_node(nearest)?;
    let place =
        |what, node: Option<usize>| node.map_or(String::new(), |node| format!("; the {what} is on {node}"));
    let summary = format!(
        "nodes online: {online}; an engine runs on {chosen}{}{}",
        place("drive", drive_node),
        place("GPU", gpu_node)
    );
    let facts =
        json!({ "online": online, "engine_node": chosen, "drive_node": drive_node, "gpu_node": gpu_node });
    let check = Check::new("numa", summary, facts);
    Ok(match nearest {
        Some(node) if node != chosen => {
            check.warn(format!("Let this process run on the cores of node {node}."))
        }
        _ if drive_node.is_some_and(|node| node != chosen) => {
            check.note("Every read crosses between nodes. Prefer a drive on the GPU's node.")
        }
        _ => check,
    })
}

pub fn cuda(gpu: &understage::Result<GpuFacts>) -> Check {
    let GpuFacts { pci_address, free_bytes, is_integrated } = match gpu {
        Ok(gpu) => gpu,
        Err(cause) => {
            return Check::new("cuda", cause.to_string(), json!({ "available": false }))
                .note("Serving into host memory needs no GPU.");
        }
    };
    let shared = if *is_integrated { ", shared with the host" } else { "" };
    let facts = json!({ "available": true, "pci_address": pci_address, "free_bytes": free_bytes, "integrated": is_integrated });
    Check::new("cuda", format!("cuda:0 at {pci_address} has {} free{shared}", ByteSize(*free_bytes)), facts)
        .set("device = \"cuda\"", "a GPU is present")
}
