//! The release's configuration and pipeline files, and every key and value that they may have.

use std::path::{Path, PathBuf};

use understage::{
    Backend, Config, DecoderKind, Device, DirectIo, ErrorKind, ExpertConfig, Pipeline, Policy, ReaderKind,
    Sharing,
};

use super::model::Model;

fn released(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/f39854f").join(name)
}

pub fn load(name: &str) -> Config {
    Config::load(released(&format!("configs/{name}.toml"))).unwrap()
}

#[test]
fn the_configurations_for_the_host_serve() {
    let model = Model::write("configurations");
    model.check_served_with(&load("default"));

    let buffered = load("buffered");
    assert_eq!(buffered.io.direct, DirectIo::Off);
    model.check_served_with(&buffered);

    let container = load("container");
    assert_eq!(container.io.reader, ReaderKind::Pread);
    model.check_served_with(&container);

    let mut pinned = load("pinned");
    assert_eq!(pinned.backend, Backend::Pinned);
    assert!(pinned.memory.lock);
    // A machine may allow no locked memory.
    pinned.memory.lock = false;
    model.check_served_with(&pinned);
}

#[test]
fn the_pipelines_serve() {
    let model = Model::write("pipelines");
    let mut config = Config::default();
    config.experts = Some(ExpertConfig::new(2, 8));
    for name in ["inline", "fused", "staged", "every-key"] {
        config.pipeline = Pipeline::load(released(&format!("pipelines/{name}.toml"))).unwrap();
        assert_eq!(config.pipeline.name(), name);
        model.check_served_with(&config);
    }
    for built_in in [Pipeline::inline(), Pipeline::fused(), Pipeline::staged()] {
        assert_eq!(Pipeline::load(built_in.name()).unwrap(), built_in);
        config.pipeline = built_in;
        model.check_served_with(&config);
    }
    assert_eq!(Pipeline::from_toml("driver = 'caller'").unwrap().name(), "custom");
}

#[test]
fn every_key_sets_its_field() {
    let mut config = Config::default();
    config.pipeline = Pipeline::load(released("pipelines/every-key.toml")).unwrap();
    config.device = Device::Cuda(0);
    config.backend = Backend::Disk;
    config.memory.host_budget = Some(512 << 20);
    config.memory.device_budget = Some(256 << 20);
    config.memory.numa_node = Some(0);
    config.memory.lock = false;
    config.io.reader = ReaderKind::Pread;
    config.io.direct = DirectIo::Off;
    config.io.pread_threads = 3;
    config.io.min_read = 4 << 10;
    config.io.max_row_read = 32 << 10;
    config.io.max_row_gap = 512;
    config.io.expert_read = 64 << 10;
    config.io.expert_window = 1 << 20;
    config.io.keep_alive_ms = 50;
    config.rows.enabled = true;
    config.rows.batch_tokens = 4;
    config.rows.decode_tokens = 2;
    config.rows.cache_mib = Some(2);
    config.rows.decoder = DecoderKind::Scalar;
    let experts = config.experts.insert(ExpertConfig::new(3, 8));
    experts.policy = Policy::Lru;
    experts.sharing = Sharing::Pool;
    experts.host_cache_mib = 1;
    assert_eq!(load("every-key"), config);
}

#[test]
fn every_value_keeps_its_spelling() {
    let with = |key: &str, value: &str| Config::from_toml(&format!("{key} = '{value}'")).unwrap();
    for (name, device) in [("host", Device::Host), ("cuda:3", Device::Cuda(3))] {
        assert_eq!(with("device", name).device, device);
        assert_eq!(name.parse::<Device>().unwrap(), device);
        assert_eq!(device.to_string(), name);
    }
    for (name, backend) in [("disk", Backend::Disk), ("pinned", Backend::Pinned)] {
        assert_eq!(with("backend", name).backend, backend);
        assert_eq!(name.parse::<Backend>().unwrap(), backend);
        assert_eq!(backend.to_string(), name);
    }
    let readers =
        [("auto", ReaderKind::Auto), ("io_uring", ReaderKind::IoUring), ("pread", ReaderKind::Pread)];
    for (name, reader) in readers {
        assert_eq!(with("io.reader", name).io.reader, reader);
        assert_eq!(reader.to_string(), name);
    }
    for (name, direct) in [("auto", DirectIo::Auto), ("required", DirectIo::Required), ("off", DirectIo::Off)]
    {
        assert_eq!(with("io.direct", name).io.direct, direct);
    }
    for (name, decoder) in [
        ("auto", DecoderKind::Auto),
        ("scalar", DecoderKind::Scalar),
        ("avx2", DecoderKind::Avx2),
        ("avx512", DecoderKind::Avx512),
    ] {
        assert_eq!(with("rows.decoder", name).rows.decoder, decoder);
        assert_eq!(decoder.to_string(), name);
    }
    for (name, policy) in [("forecast", Policy::Forecast), ("lru", Policy::Lru)] {
        let config = with("[experts]\nslots = 1\ncache_mib = 1\npolicy", name);
        assert_eq!(config.experts.unwrap().policy, policy);
        assert_eq!(name.parse::<Policy>().unwrap(), policy);
    }
    for (name, sharing) in [("layer", Sharing::Layer), ("pool", Sharing::Pool)] {
        let config = with("[experts]\nslots = 1\ncache_mib = 1\nsharing", name);
        assert_eq!(config.experts.unwrap().sharing, sharing);
        assert_eq!(name.parse::<Sharing>().unwrap(), sharing);
    }
    assert!(!Config::from_toml("rows.enabled = false").unwrap().rows.enabled);
    assert_eq!(Config::from_toml("no_such_key = 1").unwrap_err().kind(), ErrorKind::Config);
}
