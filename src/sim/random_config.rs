//! Random configurations, with any topology and with queues as small as one.

use fastrand::Rng;

use super::device::GPU;
use super::fixture::{Fixture, config};
use crate::config::Role;
use crate::{Backend, Config, Device, Policy, Sharing, SlotLayout};

/// The lines of a pipeline file that place the actors: inline, fused, staged, or any other way.
pub(super) fn random_threads(random: &mut Rng) -> String {
    let threads: Vec<Vec<Role>> = match random.u8(..4) {
        0 => return "driver = \"caller\"".into(),
        1 => vec![Role::ALL.to_vec()],
        2 => Role::ALL.map(|role| vec![role]).to_vec(),
        _ => {
            let mut threads = vec![Vec::new(); 4];
            for role in Role::ALL {
                threads[random.usize(..4)].push(role);
            }
            threads.retain(|roles| !roles.is_empty());
            threads
        }
    };
    let mut tables = Vec::new();
    for roles in threads {
        let can_replicate = roles.iter().all(|role| matches!(role, Role::Reader | Role::Decoder));
        let replicas = if can_replicate { random.usize(1..=3) } else { 1 };
        let names: Vec<_> = roles.iter().map(|role| role.name()).collect();
        tables.push(format!("{{ actors = {names:?}, replicas = {replicas} }}"));
    }
    format!("thread = [{}]", tables.join(", "))
}

fn random_queues(random: &mut Rng) -> String {
    let mut depth = |max: usize| if random.bool() { 1 } else { random.usize(1..=max) };
    format!(
        "queues = {{ requests = {}, leases = {}, prefill_batches = {}, decode_batches = {}, reads = {} }}",
        depth(8) + depth(4) - 1,
        depth(8) + depth(4) - 1,
        depth(3),
        depth(3),
        depth(40)
    )
}

pub(super) fn random_config(random: &mut Rng, fixture: &Fixture) -> Config {
    let pipeline = format!("{}\n{}", random_queues(random), random_threads(random));
    let device = if random.bool() { Device::Host } else { GPU };
    let mut config = config(device, random.usize(1..=10).min(8), &pipeline);
    config.mirror = fixture.mirrors.clone();
    config.rows.batch_tokens = random.usize(1..=4);
    config.rows.decode_tokens = random.usize(1..=2);
    config.io.expert_read = 4096 << random.u8(..4);
    config.io.expert_window = 4096 << random.u8(..6);
    // Rarely, because its timer wakes the reader's thread, which can hide a wake-up that is missing.
    if config.pipeline.thread_count() > 0 && random.u8(..8) == 0 {
        config.io.keep_alive_ms = 1000;
    }

    let experts = config.experts.as_mut().unwrap();
    experts.policy = if random.bool() { Policy::Lru } else { Policy::Forecast };
    experts.sharing = Some(if random.bool() { Sharing::Layer } else { Sharing::Pool });
    experts.host_cache_mib = u64::from(device != Device::Host && random.u8(..4) == 0);
    // The smallest that holds the slots, which leaves staging anything from top-k up.
    experts.cache_mib = if experts.is_pooled() && experts.slots == Some(8) { Some(2) } else { Some(1) };
    match random.u8(..4) {
        0 => experts.join_gate_up = true,
        1 | 2 if device == Device::Host => {
            experts.layout = SlotLayout::Padded;
            experts.cache_mib = Some(2);
        }
        _ => {}
    }

    let row_source = random.u8(..8);
    if row_source > 0 && random.u8(..3) == 0 {
        fixture.remove_cache();
        config.rows.disk_cache = Some(fixture.cache_path());
        config.rows.disk_cache_size = Some(64 << 10);
        config.rows.disk_cache_group = Some(2);
    }
    match row_source {
        0 => config.backend = Backend::Pinned,
        1 | 2 => {}
        _ => add_tiny_row_cache(&mut config, fixture),
    }
    if config.memory.host_budget.is_none() && random.bool() {
        choose_slots_from_memory(&mut config, fixture);
    }
    config
}

/// A cache so small that it evicts all the time. Only a budget can make one of less than 1 MiB.
fn add_tiny_row_cache(config: &mut Config, fixture: &Fixture) {
    config.rows.cache_mib = Some(1);
    let planned: u64 = fixture.plan(config).host.iter().map(|(_, bytes)| bytes).sum();
    config.rows.cache_mib = None;
    config.memory.host_budget = Some(planned - (1 << 20) + (64 << 10));
}

/// Gives the engine about the memory that these slots would take, and leaves their number to it.
fn choose_slots_from_memory(config: &mut Config, fixture: &Fixture) {
    let plan = fixture.plan(config);
    let planned: u64 = plan.host.iter().chain(&plan.device).map(|(_, bytes)| bytes).sum();
    // The addition pays for the fewest slots, which may be more than these.
    config.memory.total = Some(planned + (512 << 10));
    let experts = config.experts.as_mut().unwrap();
    experts.slots = None;
    experts.cache_mib = None;
}
