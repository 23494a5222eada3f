//! What happens in each process behind the launcher, before its `main`. One without llama.cpp is left alone.

use std::env;

use anyhow::{Result, bail, ensure};
use understage::unstable::sys::trial::exit_before_output_ends;

use crate::host::{Linkage, WORKING_BUILD, linkage};
use crate::settings::{self, Settings};
use crate::{defaults, guard, hooks, report};

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

extern "C" fn start() {
    if let Err(error) = guard(prepare) {
        report::refuse(&error);
        exit_before_output_ends(1);
    }
}

fn prepare() -> Result<()> {
    if env::var_os(report::BOARD_VARIABLE).is_none() {
        return Ok(());
    }
    let linkage = linkage();
    if linkage == Linkage::Absent {
        return Ok(());
    }
    report::start();
    let program = env::current_exe()?;
    ensure!(
        linkage == Linkage::Shared || program.file_name() != Some("ollama".as_ref()),
        "this Ollama has a changed llama.cpp inside it, which cannot be served; expected Ollama 0.30 or later, which \
         starts a llama-server"
    );
    match linkage {
        Linkage::Stripped => bail!(
            "{} is a static build that has been stripped, so the plug-in cannot find ggml in it; use it as it was \
             built, build it with -DBUILD_SHARED_LIBS=ON, or install {WORKING_BUILD}",
            program.display()
        ),
        // SAFETY: `main` has not been called.
        Linkage::Static => unsafe { hooks::divert_static_calls() }?,
        _ => {}
    }
    for (name, value) in defaults::variables(&Settings::current()?, &settings::options()) {
        // SAFETY: the program has started no thread of its own yet.
        unsafe { env::set_var(name, value) };
    }
    Ok(())
}
