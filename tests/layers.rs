//! The source keeps to the layers and seams of docs/architecture.md.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// The modules of the library, the lowest first. Each may import only itself and those before it.
const LAYERS: &[&str] = &[
    "error",
    "lock",
    "log",
    "reserve",
    "time",
    "sys",
    "workers",
    "text",
    "hub_layout",
    "speeds",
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
const OUTSIDE_THE_CORE: &[&str] = &["bin", "lib", "sim", "testing", "timeline", "tooling", "vectors"];

/// The crates, and the parts of the command, that are built on the library.
const CLIENTS: &[&str] = &[
    "src/bin/understage",
    "bindings/c/src",
    "bindings/python/src",
    "engines/llama-cpp/launcher",
    "engines/llama-cpp/plugin/src",
];
/// The folders that are gathered into the Python package, the lowest first. An engine imports no other engine.
const PYTHON: &[&str] = &[
    "bindings/python",
    "engines/common",
    "engines/llama-cpp",
    "engines/sglang",
    "engines/transformers",
    "engines/vllm",
];

struct Source {
    path: PathBuf,
    /// The modules from its crate's root down to itself.
    modules: Vec<String>,
    /// All of it but its tests.
    product: String,
}

impl Source {
    /// The top-level module that it belongs to.
    fn module(&self) -> &str {
        self.modules.first().map_or("lib", String::as_str)
    }

    /// Each path that it names from `crate` or `super`, as modules from its crate's root, and then an item.
    fn imports(&self) -> Vec<Vec<String>> {
        let code = self.product.lines().filter(|line| !line.trim_start().starts_with("//"));
        let code = code.collect::<Vec<_>>().join(" ");
        let name = |text: &str| {
            text.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap().to_owned()
        };
        let parent = &self.modules[..self.modules.len().saturating_sub(1)];
        let mut imports = Vec::new();
        for (start, base) in [("crate::", &[][..]), ("super::", parent)] {
            for rest in code.split(start).skip(1) {
                let mut path = base.to_vec();
                let mut rest = rest;
                while let Some(after) = rest.strip_prefix(&format!("{}::", name(rest))) {
                    path.push(name(rest));
                    rest = after;
                }
                let items = rest
                    .strip_prefix('{')
                    .map_or(vec![rest], |list| list.split('}').next().unwrap().split(',').collect());
                imports.extend(items.into_iter().map(|item| [&path[..], &[name(item)]].concat()));
            }
        }
        imports
    }
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        return vec![path.to_owned()];
    }
    path.read_dir().unwrap().flat_map(|entry| files_under(&entry.unwrap().path())).collect()
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn sources_in(folder: &str) -> Vec<Source> {
    let root = in_repository(folder);
    let mut sources = Vec::new();
    for path in files_under(&root).into_iter().filter(|path| path.extension().is_some_and(|end| end == "rs"))
    {
        let parts = path.strip_prefix(&root).unwrap().with_extension("");
        let mut modules: Vec<String> = parts.iter().map(|part| part.to_str().unwrap().to_owned()).collect();
        modules.pop_if(|last| ["mod", "lib", "main"].contains(&&**last));
        if modules.iter().all(|module| module != "tests") {
            let text = std::fs::read_to_string(&path).unwrap().replace("#[cfg(test)]\nmod tests;", "");
            let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned();
            sources.push(Source { path, modules, product });
        }
    }
    assert!(!sources.is_empty(), "{folder} has no source");
    sources
}

fn core_sources() -> Vec<Source> {
    sources_in("src").into_iter().filter(|source| !OUTSIDE_THE_CORE.contains(&source.module())).collect()
}

/// Fails if any of `words` is in the core, outside the module that is `allowed` to have them.
fn assert_only_in(allowed: Option<&str>, words: &[&str]) {
    assert_none_has(core_sources().into_iter().filter(|source| Some(source.module()) != allowed), words);
}

fn assert_none_has(sources: impl IntoIterator<Item = Source>, words: &[&str]) {
    for source in sources {
        for word in words {
            assert!(!source.product.contains(word), "{} has `{word}`", source.path.display());
        }
    }
}

/// Takes away whatever imports nothing that is left. Only circles, and what imports them, remain.
fn assert_no_circle(mut imports: BTreeSet<(String, String)>) {
    loop {
        let importers: BTreeSet<String> = imports.iter().map(|(importer, _)| importer.clone()).collect();
        let imported: BTreeSet<String> = imports.iter().map(|(_, imported)| imported.clone()).collect();
        let before = imports.len();
        imports.retain(|(from, to)| importers.contains(to) && imported.contains(from));
        if imports.len() == before {
            break;
        }
    }
    assert!(imports.is_empty(), "these imports make a circle: {imports:#?}");
}

#[test]
fn imports_point_downwards() {
    for source in core_sources() {
        let layer =
            LAYERS.iter().position(|layer| *layer == source.module()).expect("every module is in LAYERS");
        for import in source.imports() {
            assert!(LAYERS[..=layer].contains(&&*import[0]), "{} imports {import:?}", source.path.display());
        }
    }
}

/// A module and its own parts may use each other.
#[test]
fn no_modules_side_by_side_import_each_other() {
    for folder in ["src"].iter().chain(CLIENTS) {
        let sources: Vec<Source> = sources_in(folder)
            .into_iter()
            .filter(|source| !["bin", "sim"].contains(&source.module()))
            .collect();
        let mut imports = BTreeSet::new();
        for source in &sources {
            for import in source.imports() {
                let Some(depth) = source.modules.iter().zip(&import).position(|(own, other)| own != other)
                else {
                    continue;
                };
                if sources.iter().any(|other| other.modules == import[..=depth]) {
                    let name = |path: &[String]| format!("{folder}/{}", path[..=depth].join("/"));
                    imports.insert((name(&source.modules), name(&import)));
                }
            }
        }
        assert_no_circle(imports);
    }
}

/// Each file of the Python package, by its module's name, with its folder and text.
fn python_modules() -> Vec<(String, &'static str, String)> {
    let mut modules = Vec::new();
    for folder in PYTHON {
        let root = in_repository(folder).join("understage");
        // An editable install links the engines into the package.
        let is_own = |path: &PathBuf| path.canonicalize().unwrap().starts_with(root.canonicalize().unwrap());
        for path in files_under(&root)
            .into_iter()
            .filter(|path| path.extension().is_some_and(|end| end == "py") && is_own(path))
        {
            let name =
                path.strip_prefix(&root).unwrap().with_extension("").to_str().unwrap().replace('/', ".");
            modules.push((name, *folder, std::fs::read_to_string(path).unwrap()));
        }
    }
    modules
}

#[test]
fn python_imports_point_downwards_and_make_no_circle() {
    let modules = python_modules();
    let mut imports = BTreeSet::new();
    // The package's own file names the engines, for `understage.transformers` to work without an import.
    for (name, folder, text) in modules.iter().filter(|(name, ..)| name != "__init__") {
        for line in text.lines().filter_map(|line| line.trim().strip_prefix("from .")) {
            let (from, items) = line.split_once(" import ").unwrap();
            let package =
                name.rsplit_once('.').filter(|_| !from.starts_with('.')).map(|(package, _)| package);
            let from = from.trim_start_matches('.');
            for item in items.split(", ") {
                let path: Vec<&str> =
                    package.into_iter().chain([from, item]).filter(|part| !part.is_empty()).collect();
                let is_named =
                    |other: &str| other == path.join(".") || other == path[..path.len() - 1].join(".");
                for (other, its_folder, _) in modules.iter().filter(|(other, ..)| is_named(other)) {
                    let is_below =
                        *its_folder == PYTHON[0] || (*its_folder == PYTHON[1] && *folder != PYTHON[0]);
                    assert!(its_folder == folder || is_below, "{name} imports {other}");
                    imports.insert((name.clone(), other.clone()));
                }
            }
        }
    }
    assert!(imports.len() > modules.len());
    assert_no_circle(imports);
}

#[test]
fn only_sys_calls_the_operating_system() {
    let calls = [
        "libc::",
        " nix::",
        "rustix::",
        "io_uring::",
        "core_affinity::",
        "hwloc2::",
        "signal_hook",
        "procfs",
    ];
    let files = ["\"/proc", "\"/sys", "\"/dev/dri"];
    for words in [&calls[..], &files] {
        assert_only_in(Some("sys"), words);
        assert_none_has(CLIENTS.iter().chain(&["src/tooling"]).flat_map(|folder| sources_in(folder)), words);
    }
    assert_only_in(Some("sys"), &["thread::Builder"]);
    for (name, _, text) in python_modules() {
        assert!(files.iter().all(|file| !text.contains(file)), "{name} reads a file of the kernel's");
    }
}

#[test]
fn only_device_knows_the_cuda_driver() {
    assert_only_in(Some("device"), &["cudarc", "cuda::"]);
}

#[test]
fn the_core_has_no_hook_for_tests_or_tooling() {
    assert_only_in(None, &["cfg(test)", "cfg(any(test", "cfg!(test)", "simulat"]);
    assert_only_in(Some("sys"), &["\"cli\""]);
}
