//! Pools, waves, hints and slots in the application's own memory.

use understage::unstable::synth::DeepSeek;
use understage::{
    Acquire, Buffer, Config, Engine, ErrorKind, OpenOptions, Pipeline, Policy, Priority, Sharing,
};

use crate::experts::check_random_acquires;
use crate::support::{Model, config, deployments, wait_until, with_experts};

fn pooled(config: Config) -> Config {
    with_experts(config, |experts| experts.sharing = Some(Sharing::Pool))
}

/// Each wave's experts, checked against the oracle.
fn waves(model: &Model, engine: &Engine, acquire: &Acquire<'_>) -> Vec<Vec<u32>> {
    let check = |lease: understage::Result<_>| {
        let lease = lease.unwrap();
        model.assert_holds_experts(0, &lease);
        lease.ids().to_vec()
    };
    engine.waves(acquire).unwrap().map(check).collect()
}

#[test]
fn a_pool_serves_the_stored_bytes_under_every_deployment() {
    let model = Model::deepseek();
    for (seed, config) in (0..).zip(deployments(12)) {
        check_random_acquires(&model, &model.engine(&pooled(config)), seed);
    }
}

#[test]
fn a_pool_lends_all_its_slots_to_one_layer() {
    let model = Model::deepseek();
    let engine = model.engine(&pooled(config(Pipeline::fused(), 10)));
    let arrays = &engine.info().slot_arrays;
    assert_eq!(arrays.len(), 3);
    assert!(arrays.iter().all(|array| array.layers == [0, 1] && array.slots == 20 + 8));

    let ids: Vec<u32> = (0..21).collect();
    assert_eq!(engine.acquire(&Acquire::new(1, &ids)).unwrap_err().kind(), ErrorKind::Capacity);
    let lease = engine.acquire(&Acquire::new(1, &ids[..20])).unwrap();
    model.assert_holds_experts(1, &lease);
    for &slot in lease.slots() {
        for (array, plane) in arrays.iter().zip(lease.planes(slot).unwrap()) {
            assert_eq!(plane.address(), array.address + slot as usize * plane.len());
        }
    }
}

#[test]
fn slots_may_be_the_applications_own_memory() {
    let model = Model::deepseek();
    let config = config(Pipeline::fused(), 4);
    let config = model.adapt(&config);
    let plan = Engine::plan(&model.checkpoint, &config).unwrap();
    // A guard byte on each side, which also leaves every array unaligned.
    let mut memory: Vec<Vec<u8>> = plan.slot_arrays.iter().map(|array| vec![0xEE; array.bytes + 2]).collect();
    let mut open = |short_by: usize| {
        // SAFETY: `memory` outlives the engine and its lease, and is not touched until they are gone.
        let lend = |array: &mut Vec<u8>| unsafe {
            Buffer::from_raw_parts(array.as_mut_ptr() as usize + 1, array.len() - 2 - short_by, config.device)
        };
        Engine::open_with(
            &model.checkpoint,
            &config,
            OpenOptions::new().slot_memory(memory.iter_mut().map(lend).collect()),
        )
    };
    let refusal = open(1).unwrap_err().to_string();
    assert_eq!(
        refusal,
        "buffer 0 of the slot memory has 67583 bytes on host, expected at least 67584 on host"
    );
    let mut slots = [0; 4];
    drop(open(0).unwrap().acquire_into(&Acquire::new(1, &[31, 0, 7, 9]), &mut slots).unwrap());

    let bank = &model.checkpoint.expert_banks()[1];
    for (id, slot) in [31, 0, 7, 9].into_iter().zip(slots) {
        let planes = memory[3..].iter().zip(bank.planes());
        let served =
            planes.flat_map(|(array, plane)| &array[1 + slot as usize * plane.bytes()..][..plane.bytes()]);
        assert!(served.eq(&model.oracle.expert(bank, id).unwrap()));
    }
    assert!(memory.iter().all(|array| array[0] == 0xEE && array.last() == Some(&0xEE)));
}

#[test]
fn waves_read_each_expert_once_with_any_number_of_slots() {
    let model = Model::deepseek();
    let prompt: Vec<u32> = (0..2048 * 8).map(|index| index * 7 % 32).collect();
    for slots in [1, 2, 4, 16] {
        for config in
            deployments(slots).into_iter().step_by(3).flat_map(|config| [pooled(config.clone()), config])
        {
            let engine = model.engine(&config);
            drop(engine.acquire(&Acquire::new(0, &[20])).unwrap());
            let waves = waves(&model, &engine, &Acquire::new(0, &prompt));
            assert_eq!(waves[0], [20]);
            assert_eq!(waves[1..].concat(), (0..32).filter(|&id| id != 20).collect::<Vec<_>>());
            assert_eq!((engine.stats().expert_requests, engine.stats().experts_read), (33, 32), "{config:?}");
        }
    }
}

#[test]
fn a_prefill_leaves_what_decode_keeps_using() {
    let model = Model::new(&DeepSeek { experts: 128, ..DeepSeek::small() }.blueprint());
    let favourites: Vec<u32> = (40..52).collect();
    let everything: Vec<u32> = (0..128).collect();
    for policy in [Policy::Forecast, Policy::Lru] {
        let engine =
            model.engine(&with_experts(config(Pipeline::fused(), 16), |experts| experts.policy = policy));
        let decode = |ids: &[u32]| drop(engine.acquire(&Acquire::new(0, ids)).unwrap());
        decode(&[1, 2, 3, 4]);
        for _ in 0..4 {
            favourites.chunks(6).for_each(decode);
        }
        waves(&model, &engine, &Acquire::new(0, &everything).priority(Priority::Prefill));
        let misses = engine.stats().expert_misses;
        favourites.chunks(6).for_each(decode);
        assert_eq!((misses, engine.stats().expert_misses), (128, 128), "{policy:?}");
    }
}

#[test]
fn a_decode_step_can_start_on_its_resident_experts() {
    let model = Model::deepseek();
    let engine = model.engine(&config(Pipeline::fused(), 8));
    drop(engine.acquire(&Acquire::new(0, &[5, 9, 30])).unwrap());
    let step = Acquire::new(0, &[9, 1, 30, 2, 1]);
    let mut series = engine.waves(&step).unwrap();
    assert_eq!(series.resident(), [9, 30]);
    // Both may be held at once, as together they fit.
    let hits = series.next().unwrap().unwrap();
    let misses = series.next().unwrap().unwrap();
    assert_eq!((hits.ids(), misses.ids(), misses.slot_of(9)), (&[9, 30][..], &[1, 2][..], None));
    assert!(series.next().is_none());
    assert_eq!(waves(&model, &engine, &step), [[1, 2, 9, 30]]);
}

#[test]
fn waves_make_do_beside_other_leases_and_may_be_dropped() {
    let model = Model::deepseek();
    let engine = model.engine(&config(Pipeline::fused(), 4));
    let held = engine.acquire(&Acquire::new(0, &[0, 1, 2])).unwrap();
    let rest = Vec::from_iter(3..12);
    assert_eq!(waves(&model, &engine, &Acquire::new(0, &rest)).concat(), rest);
    drop(held);
    engine.waves(&Acquire::new(0, &rest)).unwrap().nth(2).unwrap().unwrap();
    model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, &[20, 21, 22, 23])).unwrap());
}

#[test]
fn a_hinted_expert_evicts_nothing_and_is_read_once() {
    let model = Model::deepseek();
    for config in deployments(4) {
        let engine = model.engine(&config);
        let acquire =
            |ids: &[u32]| model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, ids)).unwrap());
        acquire(&[0, 1, 2, 3]);
        engine.hint_experts(&Acquire::new(0, &[7, 3, 8, 7])).unwrap();
        wait_until("both hinted experts are being read", || {
            assert!(engine.poll().is_none());
            engine.stats().experts_read >= 6
        });
        acquire(&[0, 1, 2, 3]);
        assert_eq!(engine.stats().expert_misses, 4);
        acquire(&[7, 8]);
        let stats = engine.stats();
        assert_eq!((stats.expert_misses, stats.expert_staging_hits, stats.experts_read), (6, 2, 6));
        assert_eq!(engine.hint_experts(&Acquire::new(0, &[32])).unwrap_err().kind(), ErrorKind::Request);
    }
}
