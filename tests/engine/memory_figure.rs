//! One figure sizes everything, and any other setting combines with it.

use understage::unstable::synth::DeepSeek;
use understage::{Acquire, Config, Engine, ErrorKind, MemoryPlan, SlotLayout, TensorRole};

use crate::process::library_threads;
use crate::support::{Model, config_from_memory, rerun_in_child, wait_until};

const MIB: u64 = 1 << 20;

/// 21 MB of experts, and 8 MiB of tables.
fn model() -> Model {
    Model::new(&DeepSeek { expert_layers: 6, experts: 64, ..DeepSeek::small() }.blueprint())
}

fn plan(model: &Model, toml: &str) -> understage::Result<MemoryPlan> {
    Engine::plan(&model.checkpoint, &Config::from_toml(toml)?)
}

fn total(plan: &MemoryPlan) -> u64 {
    plan.host.iter().chain(&plan.device).map(|(_, bytes)| bytes).sum()
}

fn bytes_for(plan: &MemoryPlan, purpose: &str) -> u64 {
    plan.host.iter().find(|item| item.0 == purpose).map_or(0, |item| item.1)
}

#[test]
fn it_is_a_size_or_a_key_of_the_table() {
    let total = |toml| Config::from_toml(toml).unwrap().memory.total;
    for toml in ["memory = '8GiB'", "memory = 8589934592", "[memory]\ntotal = '8 GiB'\nlock = false"] {
        assert_eq!(total(toml), Some(8 << 30), "{toml}");
    }
    for toml in ["memory = 'lots'", "memory = -1", "memory = true", "memory.totl = 1"] {
        assert!(Config::from_toml(toml).unwrap_err().to_string().contains("line 1"), "{toml}");
    }
}

#[test]
fn the_plan_fills_it_and_never_exceeds_it() {
    let model = model();
    // Each starts a little above its least figure, in KiB.
    let others = [
        ("", 26_000),
        ("rows.enabled = false", 8_000),
        ("rows.cache_mib = 1", 26_000),
        ("device = 'cuda'", 34_000),
        ("experts.sharing = 'layer'", 26_000),
        ("experts = { layout = 'packed', policy = 'lru' }", 26_000),
        ("experts.join_gate_up = true", 26_000),
    ];
    for (other, start) in others {
        let mut slots = 0;
        for kib in (start..start + 4000).step_by(333) {
            let plan = plan(&model, &format!("memory = '{kib} KiB'\n{other}")).unwrap();
            assert!((kib * 1000..=kib * 1024).contains(&total(&plan)), "{other} in {kib} KiB: {plan:?}");
            let now: usize = plan.slot_pools.iter().map(|pool| pool.slots).sum();
            assert!(now >= std::mem::replace(&mut slots, now), "{other} in {kib} KiB");
        }
    }
}

#[test]
fn the_minimum_that_a_refusal_names_opens_and_serves() {
    let model = model();
    for other in ["", "rows.enabled = false", "experts.slots = 40", "backend = 'pinned'\nmemory.lock = false"]
    {
        let toml = |mib| format!("memory.total = '{mib} MiB'\n{other}");
        let refusal = plan(&model, &toml(0)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Capacity);
        let message = refusal.to_string();
        let minimum: u64 =
            message.split_once("at least ").unwrap().1.split_once(" MiB").unwrap().0.parse().unwrap();
        assert!(plan(&model, &toml(minimum - 1)).is_err(), "{message}");
        let engine = model.engine(&Config::from_toml(&toml(minimum)).unwrap());
        model.assert_holds_experts(
            5,
            &engine.acquire(&Acquire::new(5, &[0, 9, 18, 27, 36, 45, 54, 63])).unwrap(),
        );
    }
}

#[test]
fn other_settings_win() {
    let model = model();
    let chosen = plan(&model, "memory = '28 MiB'").unwrap();
    assert_eq!((chosen.slot_pools.len(), chosen.slot_pools[0].layout), (1, SlotLayout::Padded));
    assert!(chosen.slot_arrays.is_empty() && bytes_for(&chosen, "expert staging") == 0);
    assert!(bytes_for(&chosen, "row cache") > 0);

    let given = plan(&model, "memory = '28 MiB'\nexperts.slots = 9").unwrap();
    assert!(given.slot_pools.iter().all(|pool| (pool.slots, pool.layout) == (9, SlotLayout::Packed)));
    assert!(bytes_for(&given, "row cache") > bytes_for(&chosen, "row cache"));

    let capped = plan(&model, "memory = '28 MiB'\nexperts.cache_mib = 3").unwrap();
    assert!((2 * MIB..=3 * MIB).contains(&bytes_for(&capped, "expert slots")));

    let on_gpu =
        plan(&model, "device = 'cuda'\nmemory = { total = '1 GiB', device_budget = '9 MiB' }").unwrap();
    assert!((8 * MIB..=9 * MIB).contains(&on_gpu.device.iter().map(|item| item.1).sum()));

    let ample = plan(&model, "memory = '1 TiB'").unwrap();
    assert_eq!((ample.slot_pools[0].slots, ample.slot_pools[0].spare_slots), (6 * 64, 0));
    assert!(total(&ample) < 64 * MIB && ample.refusal.is_none());

    for (toml, words) in [
        ("experts.policy = 'lru'", "set memory"),
        ("memory = '1 GiB'\ndevice = 'cuda'\nexperts.layout = 'padded'", "is for the host"),
        ("memory = '1 GiB'\nexperts = { layout = 'padded', join_gate_up = true }", "needs experts.layout"),
        ("memory = '1 GiB'\nexperts.layers = [6]", "experts.layers has 6"),
    ] {
        let refusal = plan(&model, toml).unwrap_err();
        assert!(refusal.kind() == ErrorKind::Config && refusal.to_string().contains(words), "{refusal}");
    }
}

#[test]
fn only_the_listed_layers_get_slots() {
    let model = model();
    let engine = model.engine(&Config::from_toml("memory = '1 GiB'\nexperts.layers = [4, 1]").unwrap());
    let pool = &engine.info().slot_pools[0];
    assert_eq!((&pool.layers[..], pool.slots), (&[1, 4][..], 128));
    model.assert_holds_experts(4, &engine.acquire(&Acquire::new(4, &[3])).unwrap());
    let refusal = engine.acquire(&Acquire::new(2, &[3])).unwrap_err();
    assert_eq!(refusal.to_string(), "layer 2 is not served, because experts.layers is [4, 1]");
    assert!(plan(&model, "memory = '1 GiB'\nexperts.layers = []").unwrap().slot_pools.is_empty());
}

#[test]
fn slots_become_resident_without_a_request() {
    if rerun_in_child(|child| child) {
        return;
    }
    let resident_bytes = || {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        pages.split(' ').nth(1).unwrap().parse::<u64>().unwrap() * rustix::param::page_size() as u64
    };
    let model = model();
    let config = model.adapt(&config_from_memory(20 * MIB));
    let before = resident_bytes();
    let engine = Engine::open(&model.checkpoint, &config).unwrap();
    // Reads that race with it keep their bytes.
    let lease = engine.acquire(&Acquire::new(0, &[1, 2, 3])).unwrap();
    wait_until("the slots are resident", || resident_bytes() > before + 18 * MIB);
    wait_until("its thread has ended", || {
        library_threads().iter().all(|thread| thread.name != "us-populate")
    });
    model.assert_holds_experts(0, &lease);
}

#[test]
fn every_served_tensor_has_its_role() {
    for model in [model(), Model::qwen(false)] {
        let checkpoint = &model.checkpoint;
        let mut rows_found = vec![0; checkpoint.tables().len()];
        for tensor in checkpoint.external_tensors() {
            match checkpoint.roles_of(tensor.name())[..] {
                [TensorRole::Experts { layer, plane, expert: None, chunk_experts: false, .. }] => {
                    assert_eq!(
                        checkpoint.expert_banks()[layer as usize].planes()[plane].tensor(),
                        tensor.name()
                    );
                }
                [TensorRole::Rows { table, table_row, tensor_row: 0, rows, .. }] => {
                    assert_eq!(table_row, rows_found[table]);
                    rows_found[table] += rows;
                }
                ref roles => panic!("{} has {roles:?}", tensor.name()),
            }
        }
        assert!(rows_found.into_iter().eq(checkpoint.tables().iter().map(|table| table.rows())));
        assert!(checkpoint.roles_of("token_embd.weight").is_empty());
    }
}
