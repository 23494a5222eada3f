use understage::{Acquire, CancelToken, Config, Engine, ErrorKind, Pipeline, Policy};

use crate::support::{Model, WAIT, config, deployments, with_experts};

/// Overlapping acquires with repeats, some cancelled, on an engine with 24 slots.
pub fn check_random_acquires(model: &Model, engine: &Engine, seed: u64) {
    let random = &mut fastrand::Rng::with_seed(seed);
    for _ in 0..12 {
        let mut submit = || {
            let layer = random.u32(0..2);
            let token = CancelToken::new();
            let ids: Vec<u32> = (0..random.usize(0..=8)).map(|_| random.u32(0..32)).collect();
            let ticket = engine.submit_acquire(&Acquire::new(layer, &ids).cancel_on(&token)).unwrap();
            if random.u8(0..4) == 0 {
                token.cancel();
            }
            (ticket, layer, ids, token)
        };
        let leases = [submit(), submit(), submit()].map(|(ticket, layer, ids, token)| {
            let completion = engine.wait_for(ticket, WAIT).unwrap();
            match completion.result {
                Ok(()) => assert_eq!(completion.lease.as_ref().unwrap().ids(), ids),
                Err(error) => assert!(
                    token.is_cancelled() && error.kind() == ErrorKind::Cancelled,
                    "seed {seed}: {error}"
                ),
            }
            completion.lease.map(|lease| (layer, lease))
        });
        for (layer, lease) in leases.iter().flatten() {
            model.assert_holds_experts(*layer, lease);
        }
    }
    // Every slot can be taken over, so no reference to one has leaked. These acquires also miss more
    // experts than the staging holds.
    for ids in [0..24, 8..32] {
        model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, &ids.collect::<Vec<_>>())).unwrap());
    }
}

#[test]
fn every_deployment_serves_the_stored_bytes() {
    let model = Model::deepseek();
    for (seed, config) in (0..).zip(deployments(24)) {
        check_random_acquires(&model, &model.engine(&config), seed);
    }
}

#[test]
fn slots_are_chosen_as_the_reference_store_chooses_them() {
    let model = Model::deepseek();
    let engine =
        model.engine(&with_experts(config(Pipeline::fused(), 3), |experts| experts.policy = Policy::Lru));
    let slots = |ids: &[u32]| engine.acquire(&Acquire::new(1, ids)).unwrap().slots().to_vec();
    assert_eq!(slots(&[3, 3, 1, 2]), [2, 2, 0, 1]);
    assert_eq!(slots(&[3]), [2]);
    assert_eq!(slots(&[4]), [0]);
    assert_eq!((engine.stats().expert_requests, engine.stats().expert_misses), (5, 4));
}

#[test]
fn a_plane_is_one_array_of_slots() {
    let model = Model::deepseek();
    let lease = model.engine(&config(Pipeline::fused(), 4)).acquire(&Acquire::new(0, &[9, 8, 7])).unwrap();
    for (first, third) in lease.planes(0).unwrap().iter().zip(lease.planes(2).unwrap()) {
        assert_eq!(third.address(), first.address() + 2 * first.len());
    }
    assert!(lease.planes(3).is_none());
    // Its engine has gone by now.
    model.assert_holds_experts(0, &lease);
}

#[test]
fn an_acquire_that_cannot_fit_changes_nothing() {
    let model = Model::deepseek();
    for config in deployments(4) {
        let engine = model.engine(&config);
        let acquire = |ids: &[u32]| engine.acquire(&Acquire::new(0, ids));
        drop(acquire(&[30]).unwrap());
        let held = acquire(&[0, 1, 2]).unwrap();
        let before = engine.stats();
        assert_eq!(acquire(&[3, 4, 5, 6, 7]).unwrap_err().kind(), ErrorKind::Capacity);
        assert!(
            acquire(&[0, 4, 5])
                .unwrap_err()
                .to_string()
                .contains("must load 2 experts, but leases and other acquires leave 1")
        );
        assert_eq!(
            acquire(&[32]).unwrap_err().to_string(),
            "layer 0 has no expert 32, expected an id below 32"
        );
        assert_eq!(engine.stats(), before);
        model.assert_holds_experts(0, &acquire(&[30, 1]).unwrap());
        assert_eq!(engine.stats().reads, before.reads);
        model.assert_holds_experts(0, &held);
        drop(held);
        model.assert_holds_experts(0, &acquire(&[3, 4, 5, 6]).unwrap());
    }
}

#[test]
fn two_acquires_share_one_read() {
    let model = Model::deepseek();
    let engine = model.engine(&config(Pipeline::staged(), 4));
    let tickets = [0, 1].map(|_| engine.submit_acquire(&Acquire::new(0, &[5])).unwrap());
    for ticket in tickets {
        model.assert_holds_experts(0, &engine.wait_for(ticket, WAIT).unwrap().lease.unwrap());
    }
    assert_eq!((engine.stats().expert_misses, engine.stats().reads), (1, 3));
}

#[test]
fn the_budget_covers_slots_and_staging() {
    let model = Model::deepseek();
    let configure = |cache_mib| {
        let mut config = model.adapt(&Config::default());
        config.rows.enabled = false;
        config.experts = Some(crate::support::sized_experts(18, cache_mib));
        config
    };
    let open = |cache_mib| Engine::open(&model.checkpoint, &configure(cache_mib));
    // The slots alone would fit in 2 MiB.
    let refusal = open(2).unwrap_err().to_string();
    assert!(
        refusal.contains("18 slots in each of 2 layers take 1990656 bytes")
            && refusal.contains("raise it to 3"),
        "{refusal}"
    );
    let plan = Engine::plan(&model.checkpoint, &configure(3)).unwrap();
    let experts = plan.host.iter().filter(|(purpose, _)| purpose.starts_with("expert"));
    assert!((2 << 20..=3 << 20).contains(&experts.map(|(_, bytes)| bytes).sum::<u64>()));
    assert_eq!(open(3).unwrap().info().host_bytes, plan.host.iter().map(|(_, bytes)| bytes).sum::<u64>());
    assert_eq!(open(0).unwrap_err().kind(), ErrorKind::Config);
}
