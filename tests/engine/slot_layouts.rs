//! Where a miss's bytes go: straight into its slot wherever the layout allows, and never into a neighbour.

use understage::{Acquire, Buffer, Engine, ErrorKind, OpenOptions, Pipeline, Policy, Sharing, SlotLayout};

use crate::experts::check_random_acquires;
use crate::support::{Model, config, config_from_memory, deployments, report_skip, wait_until, with_experts};

fn uploads(engine: &Engine) -> u64 {
    engine.profile().iter().find(|stage| stage.actor == "uploader").unwrap().service.count()
}

#[test]
fn padded_slots_serve_unaligned_planes_with_no_copy() {
    let model = Model::unaligned();
    for (seed, config) in (0..).zip(deployments(24)) {
        let engine = model.engine(&with_experts(config, |experts| experts.layout = SlotLayout::Padded));
        check_random_acquires(&model, &engine, seed);
        assert!(engine.stats().experts_read > 0 && uploads(&engine) == 0);
    }
}

#[test]
fn a_packed_pool_takes_reads_only_where_its_planes_are_whole_sectors() {
    for (model, is_aligned) in [(Model::deepseek(), true), (Model::unaligned(), false)] {
        let engine = model.engine(&with_experts(config(Pipeline::fused(), 8), |experts| {
            experts.sharing = Some(Sharing::Pool);
            experts.policy = Policy::Lru;
        }));
        if engine.info().alignment != 512 {
            return report_skip("the file system has no direct I/O in sectors of 512 bytes");
        }
        // The neighbours stay leased, and are checked after every miss.
        let neighbours = engine.acquire(&Acquire::new(1, &[0, 1, 2, 3])).unwrap();
        for first in (0..32).step_by(8).cycle().take(12) {
            let ids: Vec<u32> = (first..first + 8).collect();
            model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, &ids)).unwrap());
            model.assert_holds_experts(1, &neighbours);
        }
        assert_eq!(uploads(&engine), if is_aligned { 0 } else { engine.stats().expert_misses });
    }
}

#[test]
fn a_hint_lands_in_a_spare_slot_and_evicts_nothing() {
    let model = Model::unaligned();
    let engine = model.engine(&config_from_memory(3 << 20));
    let pool = &engine.info().slot_pools[0];
    // Layer 0 and the last experts of layer 1 fill the pool.
    let residents: Vec<u32> = (0..32).collect();
    let others: Vec<u32> = (0..32).rev().take(pool.slots - pool.spare_slots - 32).collect();
    let use_residents = || {
        engine.acquire(&Acquire::new(0, &residents)).unwrap();
        engine.acquire(&Acquire::new(1, &others)).unwrap();
    };
    use_residents();
    let before = engine.stats();
    engine.hint_experts(&Acquire::new(1, &[7])).unwrap();
    wait_until("the hint has been read", || engine.stats().useful_bytes > before.useful_bytes);
    use_residents();
    model.assert_holds_experts(1, &engine.acquire(&Acquire::new(1, &[7])).unwrap());
    let after = engine.stats();
    assert_eq!(
        (after.experts_read - before.experts_read, after.expert_misses - before.expert_misses),
        (1, 1)
    );
    assert_eq!((after.expert_hints_used, after.expert_staging_hits, uploads(&engine)), (1, 1, 0));
}

#[test]
fn gate_and_up_share_an_array_on_request() {
    let model = Model::unaligned();
    let config =
        model.adapt(&with_experts(config_from_memory(3 << 20), |experts| experts.join_gate_up = true));
    let arrays = Engine::plan(&model.checkpoint, &config).unwrap().slot_arrays;
    assert!(arrays.iter().map(|array| (array.plane, array.joined_plane)).eq([(0, Some(1)), (2, None)]));
    let memory = || arrays.iter().map(|array| Buffer::from(vec![0; array.bytes])).collect();
    let engine =
        Engine::open_with(&model.checkpoint, &config, OpenOptions::new().slot_memory(memory())).unwrap();
    let lease = engine.acquire(&Acquire::new(1, &[30, 2, 11])).unwrap();
    model.assert_holds_experts(1, &lease);
    let joined = &engine.info().slot_arrays[0];
    for &slot in lease.slots() {
        let [gate, up, _] = lease.planes(slot).unwrap() else { panic!("an expert has three planes") };
        assert_eq!(gate.address(), joined.address + slot as usize * (joined.bytes / joined.slots));
        assert_eq!(up.address(), gate.address() + gate.len());
    }

    let padded = model.adapt(&config_from_memory(3 << 20));
    let refusal =
        Engine::open_with(&model.checkpoint, &padded, OpenOptions::new().slot_memory(memory())).unwrap_err();
    assert!(refusal.kind() == ErrorKind::Config && refusal.to_string().contains("experts.layout"));
}

#[test]
fn an_id_of_minus_one_takes_no_slot() {
    let model = Model::deepseek();
    let engine = model.engine(&config(Pipeline::fused(), 2));
    let ids = [Acquire::NONE, 5, Acquire::NONE, 3];
    let mut slots = [9; 4];
    let lease = engine.acquire_into(&Acquire::new(0, &ids), &mut slots).unwrap();
    assert_eq!((slots, lease.slot_of(Acquire::NONE)), ([-1, 1, -1, 0], None));
    engine.hint_experts(&Acquire::new(0, &ids)).unwrap();
    assert_eq!(engine.waves(&Acquire::new(0, &ids)).unwrap().resident(), [3, 5]);
    assert_eq!(engine.waves(&Acquire::new(1, &[Acquire::NONE])).unwrap().count(), 0);
    assert_eq!(engine.stats().experts_read, 2);
}
