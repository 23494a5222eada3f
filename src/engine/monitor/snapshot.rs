//! What a running model tells `understage top`. It has counts and times, and nothing of any text or routing.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::ledger::{Account, Phase, State};
use super::share::ExpertShare;
use crate::engine::Stats;
use crate::sys::status_page::FoundPage;

/// A model that is working writes far more often than this.
const STOPPED_AFTER: Duration = Duration::from_secs(3);

/// One model at one moment. The command and the model may be of different versions, so a key never changes its meaning.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Snapshot {
    /// The process's number.
    pub pid: u32,
    /// The model's file or name.
    pub model: String,
    /// What runs it, such as llama.cpp.
    pub host: String,
    /// What it is doing.
    pub state: State,
    /// For how long it has been stalled or stopped.
    pub state_seconds: f64,
    /// When this was written, in seconds since 1970.
    pub written_at: f64,
    /// How many experts the engine has room for now.
    pub total_slots: u64,
    /// The same in bytes.
    #[serde(flatten)]
    pub share: ExpertShare,
    /// The engine's totals.
    #[serde(flatten)]
    pub stats: Stats,
    /// For each phase that has had any.
    pub work: BTreeMap<Phase, Account>,
    /// What limits its speed, once it has done some work.
    pub verdict: Option<String>,
    /// What the adapter has found to make it slow.
    pub warnings: Vec<String>,
}

impl Snapshot {
    /// `None` if the model has been closed, or if the page holds something else.
    pub fn read(page: &FoundPage) -> Option<Self> {
        let mut snapshot: Self = serde_json::from_slice(&page.read()?).ok()?;
        // In a container, the process knows itself by another number.
        snapshot.pid = page.process;
        let age = unix_seconds() - snapshot.written_at;
        if snapshot.state != State::Idle && age >= STOPPED_AFTER.as_secs_f64() {
            (snapshot.state, snapshot.state_seconds) = (State::Stopped, age);
        }
        Some(snapshot)
    }
}

pub(super) fn unix_seconds() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
