//! The checks that need no file.

use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;
use understage::unstable::lab::{GpuFacts, chosen_node};
use understage::unstable::sys::command::machine::{self, HUGE_PAGE_SWITCH, io_uring_refusal};

use super::Check;

/// With less than this available, the row cache cannot have its default size.
const LITTLE_MEMORY_BYTES: u64 = 512 << 20;

pub fn io_uring() -> Check {
    let Some(cause) = io_uring_refusal() else {
        return Check::new("io_uring", "works", json!({ "available": true }));
    };
    let fix = if machine::is_io_uring_disabled() {
        "Allow it with `sysctl kernel.io_uring_disabled=0`."
    } else {
        "Use Linux 5.6 or later and, in a container, a seccomp profile that allows the three io_uring calls."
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
    let Some(mode) = machine::huge_page_mode() else {
        return Check::unknown("huge_pages", format_args!("{HUGE_PAGE_SWITCH} cannot be read"));
    };
    let check = Check::new("huge_pages", format!("transparent huge pages: {mode}"), json!({ "mode": mode }));
    match &*mode {
        "never" => check.warn(format!(
            "Write `madvise` to {HUGE_PAGE_SWITCH}, so that the experts and rows in memory are faster to reach."
        )),
        _ => check,
    }
}

pub fn cgroup() -> Check {
    let Some((bytes, source)) = machine::available_memory() else {
        return Check::unknown("cgroup", "neither the kernel nor a cgroup says how much memory is free");
    };
    // The standard library's count takes a cgroup's CPU quota into account, and the affinity mask does not.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let permitted = machine::permitted_cores().max(cores);
    let summary =
        format!("{} of memory available ({source}); time for {cores} of {permitted} cores", ByteSize(bytes));
    let facts = json!({ "available_bytes": bytes, "limited_by": source, "cores": cores, "permitted_cores": permitted });
    let check = Check::new("cgroup", summary, facts);
    if bytes < LITTLE_MEMORY_BYTES {
        check.warn("The row cache shrinks to fit, so more rows are read again. Raise the memory limit.")
    } else if cores < permitted {
        check.note(
            "A process that uses up its CPU quota is paused, which shows in p99. Prefer a cpuset to a quota.",
        )
    } else {
        check
    }
}

pub fn numa(file: &Path, gpu: Option<&GpuFacts>) -> Result<Check> {
    let online = machine::online_nodes().unwrap_or_else(|| "0".into());
    let drive_node = machine::node_of_drive(file);
    let gpu_node = gpu.and_then(|gpu| machine::node_of_pci_device(&gpu.pci_address));
    let nearest = gpu_node.or(drive_node);
    let chosen = chosen_node(nearest)?;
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
}
