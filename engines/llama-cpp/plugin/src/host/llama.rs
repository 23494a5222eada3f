//! The three functions of llama.cpp that the plug-in stands in for, and how to call the real ones.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use understage::unstable::sys::linking::Detour;

use super::Handle;
use super::symbols::{address_of, function};

/// A struct of parameters that llama.cpp takes by value, and whatever follows it on the stack.
///
/// Those structs change with almost every release. But any large struct is passed in memory, so a larger one carries
/// it along unread.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Parameters(MaybeUninit<[usize; 64]>);

/// The first fields of a context's parameters, in tokens.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ContextSizes {
    /// 0 stands for the model's longest.
    pub context: u32,
    /// The most in one call.
    pub batch: u32,
    /// The most in one pass through the model.
    pub pass: u32,
}

impl Parameters {
    /// Only a copy may be changed, because the end of the argument is really the caller's memory.
    pub fn copied(&self) -> Self {
        // SAFETY: it is a reference. A volatile read keeps the compiler from using the original as the copy.
        unsafe { std::ptr::read_volatile(self) }
    }

    /// # Safety
    ///
    /// These are a context's parameters.
    pub unsafe fn sizes(&mut self) -> &mut ContextSizes {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.0.as_mut_ptr().cast() }
    }
}

/// One of llama.cpp's functions, of the type `F`.
pub struct Real<F> {
    name: &'static str,
    /// In a static build, where calls do not go through the dynamic linker.
    detour: OnceLock<Detour>,
    signature: std::marker::PhantomData<F>,
}

pub type LoadFile = unsafe extern "C-unwind" fn(*const c_char, Parameters) -> Handle;
pub type LoadSplits = unsafe extern "C-unwind" fn(*const *const c_char, usize, Parameters) -> Handle;
pub type NewContext = unsafe extern "C-unwind" fn(Handle, Parameters) -> Handle;

pub static LOAD_FILE: Real<LoadFile> = Real::named("llama_model_load_from_file");
pub static LOAD_SPLITS: Real<LoadSplits> = Real::named("llama_model_load_from_splits");
pub static NEW_CONTEXT: Real<NewContext> = Real::named("llama_init_from_model");

impl<F: Copy> Real<F> {
    const fn named(name: &'static str) -> Self {
        Self { name, detour: OnceLock::new(), signature: std::marker::PhantomData }
    }

    /// Sends a static build's calls to `ours`, if it has this function.
    ///
    /// # Safety
    ///
    /// The program has not begun to run.
    pub unsafe fn divert_to(&self, ours: F) -> Result<()> {
        let Ok(address) = address_of(self.name) else { return Ok(()) };
        // SAFETY: the caller's promise, and `F` is a pointer to a function with the same signature.
        let detour = unsafe { Detour::new(address, std::mem::transmute_copy(&ours)) };
        let detour = detour.with_context(|| format!("cannot divert {} in this static build", self.name))?;
        self.detour.get_or_init(|| detour);
        Ok(())
    }

    pub fn call(&self, call: impl FnOnce(F) -> Handle) -> Result<Handle> {
        // SAFETY: each of the statics above has its function's signature.
        let real = unsafe { function(self.name) }?;
        match self.detour.get() {
            Some(detour) => Ok(detour.lifted(|| call(real))?),
            None => Ok(call(real)),
        }
    }
}

/// # Safety
///
/// It is a model that nothing else has been given.
pub unsafe fn free_model(model: Handle) -> Result<()> {
    // SAFETY: the caller's promise, and that is the function's signature.
    unsafe { function::<unsafe extern "C" fn(Handle)>("llama_model_free")?(model) };
    Ok(())
}

/// # Safety
///
/// It is a context that nothing else has been given.
pub unsafe fn free_context(context: Handle) -> Result<()> {
    // SAFETY: the caller's promise, and that is the function's signature.
    unsafe { function::<unsafe extern "C" fn(Handle)>("llama_free")?(context) };
    Ok(())
}

/// Whether this version's programs can fit a model to the GPUs by themselves. This function came with that.
pub(super) fn can_fit() -> bool {
    address_of("llama_max_tensor_buft_overrides").is_ok()
}
