//! How a GPU's memory is shared with llama.cpp.

use bytesize::MIB;

/// What is left free on a GPU, for the desktop and for what its driver and llama.cpp allocate later.
const MARGIN_BYTES: u64 = 512 * MIB;
/// A software GPU's memory is the process's own, so its hot experts take at most 1/4 of what the figure leaves.
const SOFTWARE_SHARE: u64 = 4;

/// What may be taken of a GPU's free memory.
pub fn beside_margin(free_bytes: u64) -> u64 {
    free_bytes.saturating_sub(MARGIN_BYTES)
}

/// Whether a GPU with so much free can hold `bytes` more.
pub fn has_room(free_bytes: u64, bytes: u64) -> bool {
    bytes <= beside_margin(free_bytes)
}

/// The bytes for hot experts, beside a prompt's working memory. `host_room` is given for a software GPU.
///
/// Which experts a GPU holds decides how results are rounded. So this is rounded down, by up to a fifth, and a desktop
/// that holds a little more than last time seldom changes it.
pub fn for_hot_experts(free_bytes: u64, prompt_bytes: u64, host_room: Option<u64>) -> u64 {
    let on_host = host_room.map_or(u64::MAX, |room| room / SOFTWARE_SHARE);
    let bytes = beside_margin(free_bytes).saturating_sub(prompt_bytes).min(on_host);
    let step = 1 << bytes.checked_ilog2().unwrap_or(0).saturating_sub(2);
    bytes / step * step
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hot_experts_take_what_is_left_in_coarse_steps() {
        let mib = |free: u64, room: Option<u64>| {
            for_hot_experts(free * MIB, 100 * MIB, room.map(|room| room * MIB)) / MIB
        };
        assert_eq!([600, 9000, 9400, 11_000].map(|free| mib(free, None)), [0, 8192, 8192, 10_240]);
        assert_eq!(mib(2048, Some(300)), 64);
    }
}
