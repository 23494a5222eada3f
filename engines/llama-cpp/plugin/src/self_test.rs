//! Proves that this llama.cpp is as the plug-in assumes, before any model depends on that.
//!
//! It probes ggml's layouts, serves a tiny model through them, and compares the bits with ggml's own. All of that
//! happens in a forked process first, so a crash is only a refusal.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use understage::Config;
use understage::unstable::GgufOutline;
use understage::unstable::sys::mapped_files::file_in_memory;
use understage::unstable::sys::trial::{self, Failure};

use crate::host::sample::{Sample, SampleFile};
use crate::host::{self, WORKING_BUILD, ggml};
use crate::placement::Placement;
use crate::{device, engines, loading};

const TIME_LIMIT: Duration = Duration::from_secs(30);
const SETTINGS: &str = "pipeline = 'inline'\nio = { direct = 'off', check_download = false }\nrows.cache_mib = 1\n\
                        experts = { slots = 4, layout = 'padded' }";

/// It runs once. Afterwards the layouts are known in this process.
pub fn pass() -> Result<()> {
    static OUTCOME: OnceLock<Result<(), Failure>> = OnceLock::new();
    let outcome = OUTCOME.get_or_init(|| {
        host::find()
            .map_err(|cause| Failure { step: "finding its functions".into(), cause: cause.to_string() })?;
        trial::run(TIME_LIMIT, |announce| run(announce).map_err(|error| format!("{error:#}")))
    });
    outcome.as_ref().map_err(|Failure { step, cause }| {
        anyhow!("this llama.cpp failed the plug-in's self-test while {step}: {cause}; {WORKING_BUILD} works")
    })?;
    host::probe(&|_| {})
}

fn run(announce: &dyn Fn(&str)) -> Result<()> {
    // SAFETY: a forked process has one thread. ggml would start a debugger when it aborts.
    unsafe { std::env::set_var("GGML_NO_BACKTRACE", "1") };
    host::probe(announce)?;
    announce("computing a sample by itself");
    let file = SampleFile::new();
    // SAFETY: the buffer type is ggml's.
    let expected = unsafe { Sample::load((ggml().backend_cpu_buffer_type)(), &file)?.run(None) }?;
    ensure!(expected.iter().any(|&byte| byte != 0), "the result is all zeros");

    announce("loading the sample for the plug-in");
    device::offer()?;
    let (_open, path) = file_in_memory(&file.bytes)?;
    let outline = Arc::new(GgufOutline::of_plain_file(&path, file.tensors.clone())?);
    loading::begin(outline, Placement::everything());
    // SAFETY: the device and its buffer type are ours, and the sample's tensors are never freed.
    let (sample, model) = unsafe {
        (ggml().backend_dev_type)(device::handle());
        let sample = Sample::load((ggml().backend_dev_buffer_type)(device::handle()), &file);
        (
            sample?,
            loading::end(std::ptr::dangling_mut())?
                .ok_or_else(|| anyhow!("no weight reached the plug-in"))?,
        )
    };

    announce("computing the sample with the plug-in");
    let engine = engines::open_with(model, &Config::from_toml(SETTINGS)?)?;
    // SAFETY: the device is ours.
    let found = unsafe { sample.run(Some(device::handle())) }?;
    let stats = engine.stats();
    ensure!(stats.experts_read == 4 && stats.reads > 4, "the plug-in was not given its nodes");
    ensure!(found == expected, "the plug-in's bits differ from ggml's own");
    Ok(())
}
