//! The plan that a checkpoint would get where it is meant to run, for `inspect`, `estimate` and `doctor`.

use understage::unstable::{Adapter, Application, Budget};
use understage::{Checkpoint, Config, Engine, MemoryPlan, Result};

pub struct Planned {
    pub budget: Budget,
    pub plan: MemoryPlan,
}

impl Planned {
    /// The figure of a whole model is for the whole process, as it is in llama.cpp and transformers.
    pub fn new(checkpoint: &Checkpoint, config: &Config) -> Result<Self> {
        Self::under(Application::typical(checkpoint), checkpoint, config)
    }

    pub fn under(application: Application, checkpoint: &Checkpoint, config: &Config) -> Result<Self> {
        let has_figure = config.memory.total.is_some();
        let budget = match application {
            process @ Application::Process(_) if has_figure => {
                Budget::divide(process, &[(checkpoint, Adapter::default().apply_to(config))])?
            }
            _ => Budget::divide(Application::Library, &[(checkpoint, config.clone())])?,
        };
        Ok(Self { plan: Engine::plan(checkpoint, &budget.configs[0])?, budget })
    }

    /// What the engine would open with.
    pub fn config(&self) -> &Config {
        &self.budget.configs[0]
    }
}

pub fn total(items: &[(&str, u64)]) -> u64 {
    items.iter().fold(0, |total, (_, bytes)| total.saturating_add(*bytes))
}
