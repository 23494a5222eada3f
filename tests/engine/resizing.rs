//! Slots that shrink and grow. The simulator does the same at random, under faults.

use understage::unstable::synth::DeepSeek;
use understage::unstable::sys::process::resident_bytes;
use understage::{Acquire, Config, Engine};

use crate::support::{Model, rerun_in_child, wait_until};

fn open(model: &Model, settings: &str) -> Engine {
    model.engine(&Config::from_toml(&format!("rows.enabled = false\n{settings}")).unwrap())
}

fn resize(engine: &Engine, bytes: u64) -> u64 {
    let granted = engine.resize_slots(bytes).unwrap();
    wait_until("the slots have their size", || engine.slot_bytes() == granted);
    granted
}

#[test]
fn the_most_used_experts_stay_whole_whichever_slots_they_had() {
    let model = Model::unaligned();
    for layout in ["padded", "packed"] {
        let engine = open(&model, &format!("memory = '1GiB'\nexperts.layout = '{layout}'"));
        let (most, arrays) = (engine.slot_bytes(), engine.info().slot_arrays);
        let all: Vec<u32> = (0..model.checkpoint.expert_banks()[0].experts()).collect();
        let favourites = &all[all.len() - 4..];
        for layer in [0, 1] {
            engine.acquire(&Acquire::new(layer, &all)).unwrap();
        }
        (0..20).for_each(|_| drop(engine.acquire(&Acquire::new(1, favourites)).unwrap()));

        assert!(resize(&engine, most / 3) <= most / 3);
        let misses = engine.stats().expert_misses;
        model.assert_holds_experts(1, &engine.acquire(&Acquire::new(1, favourites)).unwrap());
        assert_eq!(engine.stats().expert_misses, misses, "{layout}");
        // More than are left can still be had, for as long as they are leased.
        let least = resize(&engine, 0);
        model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, &all)).unwrap());
        wait_until("the borrowed slots have gone", || engine.slot_bytes() == least);
        assert_eq!((resize(&engine, u64::MAX), engine.info().slot_arrays), (most, arrays));
    }
}

#[test]
fn retired_slots_give_their_memory_back() {
    if rerun_in_child(|command| command) {
        return;
    }
    let model = Model::new(&DeepSeek { experts: 512, ..DeepSeek::small() }.blueprint());
    let engine = open(&model, "memory = { total = '1GiB', elastic = true }");
    let most = engine.resize_slots(u64::MAX).unwrap();
    let all: Vec<u32> = (0..512).collect();
    (0..2).for_each(|layer| drop(engine.acquire(&Acquire::new(layer, &all)).unwrap()));
    let full = resident_bytes().unwrap();
    let freed = most - resize(&engine, 0);
    assert!(full.saturating_sub(resident_bytes().unwrap()) > freed / 4 * 3, "{freed} bytes were to go");
    assert_eq!(resize(&engine, u64::MAX), most);
}
