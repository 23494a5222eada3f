//! Experts that stay on a GPU, above the host's slots.

use fastrand::Rng;

use super::fixture::{EXPERTS, Fixture, config};
use super::{Faults, check, seeds, simulate};
use crate::tooling::lab::TierCounts;
use crate::{Device, SlotLayout};

const FUSED: &str = include_str!("../../pipelines/fused.toml");
const PROMPT: usize = 6;

/// Two experts a token, which favour the lowest ids at first and the highest later.
fn routing() -> Vec<Vec<Vec<u32>>> {
    let mut random = Rng::with_seed(1);
    let mut token = |is_late: bool| {
        let first = random.u32(..EXPERTS).min(random.u32(..EXPERTS)).min(random.u32(..EXPERTS - 1));
        [first, first + 1].map(|id| if is_late { EXPERTS - 1 - id } else { id }).to_vec()
    };
    (0..160).map(|step| (0..3).map(|_| token(step >= 30)).collect()).collect()
}

/// The counts, and how many experts the host leased.
fn replay(seed: u64, host_slots: usize, gpu_slots: usize) -> (TierCounts, usize) {
    let fixture = Fixture::ragged();
    simulate(seed, Faults::None, || {
        let mut config = config(Device::Host, host_slots, FUSED);
        config.rows.enabled = false;
        config.experts.as_mut().unwrap().layout = SlotLayout::Padded;
        let (engine, mut leased) = (fixture.open(&config).unwrap(), 0);
        let on_lease = |layer, lease: &crate::Lease| {
            fixture.check_lease(layer, lease);
            leased += lease.ids().len();
            check();
        };
        (TierCounts::replay(&engine, &routing(), PROMPT, gpu_slots, on_lease).unwrap(), leased)
    })
}

#[test]
fn placement_depends_neither_on_timing_nor_on_the_hosts_slots() {
    let (expected, _) = replay(0, 3, 2);
    for seed in seeds(4) {
        assert_eq!(replay(seed, 3 + seed as usize % 5, 2).0.is_on_gpu, expected.is_on_gpu);
    }
}

#[test]
fn the_host_leases_only_what_the_gpu_lacks() {
    let [(tiered, leased), (_, leased_alone)] = [2, 0].map(|gpu_slots| replay(0, 3, gpu_slots));
    assert_eq!(leased_alone - leased, tiered.is_on_gpu.iter().filter(|&&is_on_gpu| is_on_gpu).count());
}

#[test]
fn the_tier_follows_a_change_of_subject() {
    let (counts, _) = replay(0, 3, 2);
    let last = &counts.is_on_gpu[counts.is_on_gpu.len() - 200..];
    assert!(last.iter().filter(|&&is_on_gpu| is_on_gpu).count() > 60);
}

#[test]
fn tiers_that_hold_every_expert_between_them_read_each_about_once() {
    let [(tiered, _), (host_alone, _)] = [3, 0].map(|gpu_slots| replay(0, 7, gpu_slots));
    assert!(tiered.experts_read <= 3 * u64::from(EXPERTS), "{}", tiered.experts_read);
    assert!(tiered.experts_read < host_alone.experts_read);
}
