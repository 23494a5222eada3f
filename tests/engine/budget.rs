//! One figure, divided among an application and its engines; and the layers of settings.

use bytesize::ByteSize;
use understage::unstable::{Adapter, Application, Budget, Footprint, Overrides, Source};
use understage::{Config, Device, Engine, ErrorKind, MemoryPlan, Result, Sharing, SlotLayout};

use crate::support::Model;

const MIB: u64 = 1 << 20;
const PROGRAM: Footprint = Footprint {
    held_bytes: 100 * MIB,
    dense_bytes: 200 * MIB,
    working_bytes: 50 * MIB,
    has_growing_context: false,
    free_bytes: None,
    capacity_bytes: None,
};

fn experts_alone(settings: &str) -> Config {
    Adapter { serves_tables: false, ..Adapter::default() }.apply_to(&Config::from_toml(settings).unwrap())
}

fn divide(model: &Model, footprint: Footprint, settings: &str) -> Result<Budget> {
    Budget::divide(Application::Process(footprint), &[(&model.checkpoint, experts_alone(settings))])
}

fn slots(plan: &MemoryPlan) -> usize {
    plan.slot_pools.iter().map(|pool| pool.slots - pool.spare_slots).sum()
}

fn least_mib(refusal: &understage::Error) -> u64 {
    assert_eq!(refusal.kind(), ErrorKind::Capacity);
    let message = refusal.to_string();
    message
        .split("at least ")
        .nth(1)
        .and_then(|rest| rest.split(" MiB").next()?.parse().ok())
        .expect(&message)
}

#[test]
fn the_engine_gets_what_the_process_and_its_margin_leave() {
    let model = Model::deepseek();
    let engine_bytes =
        |footprint| divide(&model, footprint, "memory = '640MiB'").unwrap().configs[0].memory.total;
    assert_eq!(engine_bytes(PROGRAM), Some((640 - 350 - 32 - 10) * MIB));
    let growing = Footprint { has_growing_context: true, ..PROGRAM };
    assert_eq!(engine_bytes(growing), Some((640 - 350 - 32 - 10) * MIB - 290 * MIB / 16));
}

#[test]
fn the_least_figure_works_and_is_nearly_the_least() {
    let model = Model::deepseek();
    for has_growing_context in [false, true] {
        for other in ["", "experts.slots = 20", "experts.cache_mib = 3"] {
            let footprint = Footprint { has_growing_context, ..PROGRAM };
            let with = |mib| divide(&model, footprint, &format!("memory = '{mib} MiB'\n{other}"));
            let refusal = with(10).unwrap_err();
            assert!(refusal.to_string().contains(other), "{refusal}");
            let least = least_mib(&refusal);
            Engine::open(&model.checkpoint, &with(least).unwrap().configs[0]).unwrap();
            // It allows for the program holding a sixteenth more.
            assert!(with(least - 8).is_err());
        }
    }
}

#[test]
fn a_figure_that_the_machine_cannot_meet_gives_way_to_what_is_free() {
    let model = Model::deepseek();
    let with_free =
        |mib: u64, settings| divide(&model, Footprint { free_bytes: Some(mib * MIB), ..PROGRAM }, settings);
    let unmet = with_free(1000, "memory = '8GiB'").unwrap();
    assert!(unmet.to_string().starts_with("8.0 GiB is more than there is room for; of 980.0 MiB"), "{unmet}");
    assert_eq!(unmet.configs, with_free(1000, "").unwrap().configs);
    // A cgroup whose limit is the figure has a little less than that to give.
    assert!(with_free(890, "memory = '1000MiB'").unwrap().to_string().starts_with("of 1000.0 MiB"));
    assert!(with_free(10, "").unwrap_err().to_string().contains("is free, expected at least"));
    assert!(divide(&model, PROGRAM, "").unwrap_err().to_string().contains("give a memory figure"));
}

#[test]
fn tables_beside_experts_get_the_share_that_one_engine_gives_them() {
    let model = Model::deepseek();
    let divide = |settings| {
        let config = Config::from_toml(settings).unwrap();
        let tables = Adapter { serves_experts: false, ..Adapter::default() }.apply_to(&config);
        let engines = [(&model.checkpoint, tables), (&model.checkpoint, experts_alone(settings))];
        let configs = Budget::divide(Application::Server(2048 * MIB), &engines).unwrap().configs;
        [configs[0].memory.total, configs[1].memory.total]
    };
    let [small, large] =
        ["memory = '64MiB'", "memory = '384MiB'"].map(divide).map(|parts| parts.map(Option::unwrap));
    assert_eq!([small[0] + small[1], large[0] + large[1]], [64 * MIB, 384 * MIB]);
    assert_eq!(large[0] - small[0], 10 * MIB);
    let [tables, experts] = divide("");
    assert!(tables.is_none() && (900 * MIB..=1024 * MIB).contains(&experts.unwrap()));
}

#[test]
fn slots_and_their_mib_each_work_alone() {
    let model = Model::deepseek();
    let plan = |settings| Engine::plan(&model.checkpoint, &Config::from_toml(settings).unwrap());
    assert_eq!(slots(&plan("experts.slots = 9").unwrap()), 2 * 9);
    let by_size = plan("experts.cache_mib = 2").unwrap();
    let pool = &by_size.slot_pools[0];
    assert_eq!(pool.slots, 2 * MIB as usize / pool.slot_bytes);
    for conflict in ["experts.slots = 32", "experts.cache_mib = 3"] {
        let settings = format!("memory = '2MiB'\nrows.enabled = false\n{conflict}");
        let refusal = Engine::plan(&model.checkpoint, &Config::from_toml(&settings).unwrap()).unwrap_err();
        assert!(refusal.to_string().contains(conflict) && least_mib(&refusal) > 2, "{refusal}");
    }
}

#[test]
fn a_flag_means_the_same_as_its_key_whatever_the_file_has() {
    let flags = Overrides { slots: Some(12), memory: Some(ByteSize::mib(64)), ..Overrides::default() };
    let whole = Config::from_toml("memory = '64MiB'\nexperts = { slots = 12, policy = 'lru' }").unwrap();
    for text in ["experts.policy = 'lru'", "memory = 1\nexperts = { slots = 3, policy = 'lru' }"] {
        assert_eq!(Source { path: None, text: text.into() }.load(&flags).unwrap(), whole);
    }
}

#[test]
fn under_an_engine_slots_are_only_a_count() {
    let model = Model::deepseek();
    let config = Config::from_toml("experts.slots = 9").unwrap();
    let pools = |adapter: Adapter| {
        let plan = Engine::plan(&model.checkpoint, &adapter.apply_to(&config)).unwrap();
        (slots(&plan), plan.slot_pools.len(), plan.slot_pools[0].layout)
    };
    assert_eq!(pools(Adapter::default()), (18, 1, SlotLayout::Padded));
    assert_eq!(
        pools(Adapter { device: Some(Device::Cuda(0)), ..Adapter::default() }),
        (18, 1, SlotLayout::Packed)
    );
    let by_layer =
        Adapter { takes_arrays: true, sharing: Sharing::Layer, max_slots: Some(7), ..Adapter::default() };
    assert_eq!(pools(by_layer), (14, 2, SlotLayout::Packed));
}
