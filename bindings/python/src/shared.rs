//! The core's engine, as tickets, leases, waves, gates and slot views share it.

use std::ops::Deref;
use std::sync::Arc;

use pyo3::prelude::*;
use understage::Engine;

use crate::Object;
use crate::error::require;
use crate::foreign::Foreign;
use crate::process::ProcessOwned;

pub type Core = ProcessOwned<SharedEngine>;

#[derive(Clone)]
pub struct SharedEngine {
    engine: Arc<Engine>,
    _slot_memory: Option<Arc<SlotMemory>>,
}

/// The application's arrays that hold the slots. They are given back only when the engine has stopped writing.
struct SlotMemory {
    engine: Arc<Engine>,
    arrays: Vec<Foreign>,
}

impl Drop for SlotMemory {
    fn drop(&mut self) {
        if self.engine.join().is_err() {
            std::mem::forget(std::mem::take(&mut self.arrays));
        }
    }
}

impl SharedEngine {
    pub fn new(engine: Engine, slot_memory: Option<Vec<Foreign>>) -> Self {
        let engine = Arc::new(engine);
        let _slot_memory = slot_memory.map(|arrays| Arc::new(SlotMemory { engine: engine.clone(), arrays }));
        Self { engine, _slot_memory }
    }

    /// Frees the engine if nothing else has it, and otherwise stops it.
    pub fn close(self) -> understage::Result<()> {
        match Arc::try_unwrap(self.engine) {
            Ok(last) => last.close(),
            Err(shared) => shared.join(),
        }
    }
}

impl Deref for SharedEngine {
    type Target = Arc<Engine>;

    fn deref(&self) -> &Arc<Engine> {
        &self.engine
    }
}

/// Borrows the `slot_memory` argument of `open`.
pub fn borrow_slot_memory(objects: &[Object<'_>]) -> PyResult<Vec<Foreign>> {
    let mut arrays: Vec<Foreign> = Vec::new();
    for (index, object) in objects.iter().enumerate() {
        let name = format!("slot_memory[{index}]");
        let array = Foreign::destination(object, None, &name)?;
        require!(array.is_packed_from(0), "{name} has gaps or is transposed, expected packed memory");
        require!(!arrays.iter().any(|earlier| earlier.overlaps(&array)), "{name} overlaps an earlier array");
        arrays.push(array);
    }
    Ok(arrays)
}
