//! What /proc says of this machine and this process.

use serde_json::{Value, json};

pub fn machine() -> Value {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").ok();
    // ARM's kernel gives no model name.
    let by_number =
        || Some(format!("{} part {}", std::env::consts::ARCH, field("/proc/cpuinfo", "CPU part")?));
    json!({
        "processor": field("/proc/cpuinfo", "model name").or_else(by_number),
        "cores": std::thread::available_parallelism().ok(),
        "kernel": kernel.as_deref().map(str::trim),
    })
}

pub fn rss_bytes() -> Option<u64> {
    status_bytes("VmRSS")
}

pub fn peak_rss_bytes() -> Option<u64> {
    status_bytes("VmHWM")
}

fn status_bytes(key: &str) -> Option<u64> {
    Some(field("/proc/self/status", key)?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

/// What follows the colon on the line that starts with `key`.
fn field(path: &str, key: &str) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    Some(text.lines().find_map(|line| line.strip_prefix(key))?.split_once(':')?.1.trim().to_owned())
}
