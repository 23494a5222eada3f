//! Values that a forked child must leave alone.

use std::mem::ManuallyDrop;
use std::ops::Deref;

use pyo3::prelude::*;

use crate::error::StoppedError;

/// A value of the process that made it. A forked child leaks its copy instead of dropping it, because the
/// value's locks and the CUDA driver's may be held by threads that the child does not have.
#[derive(Clone)]
pub struct ProcessOwned<T> {
    process: u32,
    value: ManuallyDrop<T>,
}

impl<T> ProcessOwned<T> {
    pub fn new(value: T) -> Self {
        Self { process: std::process::id(), value: ManuallyDrop::new(value) }
    }

    /// Another value of the same process, even if this is a child's copy.
    pub fn sibling<U>(&self, value: U) -> ProcessOwned<U> {
        ProcessOwned { process: self.process, value: ManuallyDrop::new(value) }
    }

    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// `None` in a forked child.
    pub fn into_inner(self) -> Option<T> {
        let mut this = ManuallyDrop::new(self);
        if this.is_inherited() {
            return None;
        }
        // SAFETY: `this` is never dropped or used again.
        Some(unsafe { ManuallyDrop::take(&mut this.value) })
    }

    /// Raises in a forked child. Call it before taking any lock of the value's.
    pub fn check_process(&self) -> PyResult<()> {
        if self.is_inherited() {
            return Err(StoppedError::new_err(format!(
                "the engine belongs to process {}, from which this one was forked; open a new one here",
                self.process
            )));
        }
        Ok(())
    }
}

impl<T> Deref for ProcessOwned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ProcessOwned<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the value is dropped only here, and nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}
