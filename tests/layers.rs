//! The source keeps to the layers and seams of docs/architecture.md.

use std::path::{Path, PathBuf};

/// The modules of the library, the lowest first. Each may import only itself and those before it.
const LAYERS: &[&str] = &[
    "error",
    "lock",
    "reserve",
    "time",
    "sys",
    "text",
    "codec",
    "hash",
    "checkpoint",
    "config",
    "policy",
    "memory",
    "io",
    "disk_cache",
    "device",
    "request",
    "download",
    "profile",
    "actor",
    "runtime",
    "engine",
];
/// What is built on the core, or only for tests.
const OUTSIDE_THE_CORE: &[&str] = &["bin", "lib", "sim", "testing", "tooling", "vectors"];

struct Source {
    path: PathBuf,
    /// The top-level module that it belongs to.
    module: String,
    /// All of it but its tests.
    product: String,
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        return vec![path.to_owned()];
    }
    path.read_dir().unwrap().flat_map(|entry| files_under(&entry.unwrap().path())).collect()
}

fn core_sources() -> Vec<Source> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = Vec::new();
    for path in files_under(&root) {
        let parts: Vec<_> =
            path.strip_prefix(&root).unwrap().with_extension("").iter().map(ToOwned::to_owned).collect();
        let module = parts[0].to_str().unwrap().to_owned();
        let is_rust = path.extension().is_some_and(|extension| extension == "rs");
        let is_test = parts.iter().any(|part| part == "tests");
        if !is_rust || is_test || OUTSIDE_THE_CORE.contains(&&*module) {
            continue;
        }
        let text = std::fs::read_to_string(&path).unwrap().replace("#[cfg(test)]\nmod tests;", "");
        let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned();
        sources.push(Source { path, module, product });
    }
    assert!(sources.len() > LAYERS.len());
    sources
}

/// Fails if any of `words` is in the core, outside the module that is `allowed` to have them.
fn assert_only_in(allowed: Option<&str>, words: &[&str]) {
    for source in core_sources().iter().filter(|source| Some(&*source.module) != allowed) {
        for word in words {
            assert!(!source.product.contains(word), "{} has `{word}`", source.path.display());
        }
    }
}

#[test]
fn imports_point_downwards() {
    for Source { path, module, product } in core_sources() {
        let layer = LAYERS.iter().position(|layer| *layer == module).expect("every module is in LAYERS");
        let code = product.lines().filter(|line| !line.trim_start().starts_with("//"));
        for rest in code.flat_map(|line| line.split("crate::").skip(1)) {
            let imported = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            assert!(LAYERS[..=layer].contains(&imported), "{} imports crate::{rest}", path.display());
        }
    }
}

#[test]
fn only_sys_calls_the_operating_system() {
    let crates = ["libc::", "nix::", "rustix::", "io_uring::", "core_affinity::", "hwloc2::"];
    assert_only_in(Some("sys"), &crates);
    assert_only_in(Some("sys"), &["\"/proc", "\"/sys", "thread::Builder"]);
}

#[test]
fn only_device_knows_the_cuda_driver() {
    assert_only_in(Some("device"), &["cudarc", "cuda::"]);
}

#[test]
fn the_core_has_no_hook_for_tests_or_tooling() {
    assert_only_in(None, &["cfg(test)", "cfg(any(test", "cfg!(test)", "\"cli\"", "simulat"]);
}
