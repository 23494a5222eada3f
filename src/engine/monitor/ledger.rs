//! Divides a model's time among prompts and generation, and between waiting for the disk and computing.
//!
//! A *pass* is one batch's way through the model. Time counts only while a pass is under way, and in the short gap
//! before a pass that generates the next token. This module is given the time and the counts, and reads neither.

use std::collections::BTreeMap;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use derive_more::Add;
use serde::{Deserialize, Serialize};

use crate::engine::Stats;

/// The recent figures are for one to two times so much work.
const WINDOW: Duration = Duration::from_secs(10);
/// A gap between two passes is never taken for sampling if it is longer than this, or than the pass before it.
const MAX_GAP: Duration = Duration::from_secs(1);
/// A model is stalled once it has waited so long, and nothing has arrived.
const STALLED_AFTER: Duration = Duration::from_secs(1);
/// A pass that is interrupted never ends. It is forgotten once the process has done nothing for so long.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);
/// A process that uses less than one part in this many of a core is not computing.
const IDLE_CORE_PARTS: u32 = 20;

/// What a pass is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// It reads a prompt.
    Prompts,
    /// It makes the next tokens.
    Generation,
    /// The adapter cannot tell, because it sees only the look-ups in a table.
    Mixed,
}

/// What a model is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// No pass is under way.
    Idle,
    /// One is.
    Working,
    /// One is waiting, and nothing has arrived from the disk for a second or more.
    Stalled,
    /// One was under way, but the process has not been heard from since. Only a reader can find this.
    Stopped,
}

/// The work of one phase.
#[derive(Debug, Clone, Copy, Default, PartialEq, Add, Serialize, Deserialize)]
pub struct Work {
    /// The tokens of the passes that have ended.
    pub tokens: u64,
    /// The time that those took.
    pub token_seconds: f64,
    /// That, with the time of the passes under way.
    pub seconds: f64,
    /// The part of it that was spent waiting for experts or rows. The rest was spent computing.
    pub stalled_seconds: f64,
    /// As in [`Stats`], like the three below.
    pub expert_requests: u64,
    /// Requests that were not in memory.
    pub expert_misses: u64,
    /// Experts that had to make room.
    pub expert_evictions: u64,
    /// From the disk.
    pub bytes_read: u64,
}

impl Work {
    /// From 0 to 1.
    pub fn stalled_share(&self) -> f64 {
        if self.seconds > 0.0 { (self.stalled_seconds / self.seconds).clamp(0.0, 1.0) } else { 0.0 }
    }
}

/// One phase's work since the engine opened, and lately.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    /// All of it.
    pub total: Work,
    /// The last 10 to 20 seconds of it, in whole passes.
    pub recent: Work,
}

/// The engine and its process at one moment.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub at: Instant,
    pub stats: Stats,
    /// Whether a caller is waiting. The statistics count a wait only when it has ended.
    pub is_waiting: bool,
}

struct Pass {
    thread: ThreadId,
    phase: Phase,
    tokens: u64,
    started: Instant,
}

/// A phase's work: all of it, the window before, and the window that is being filled.
type Windows = [Work; 3];

pub(super) struct Ledger {
    phases: BTreeMap<Phase, Windows>,
    /// Those under way.
    passes: Vec<Pass>,
    /// How long the latest pass took, and when it ended.
    latest: Option<(Duration, Instant)>,
    /// All before this has been accounted for.
    settled: Sample,
    /// The stall that has been accounted for, which is ahead of the statistics during a long wait.
    stall_ns: u64,
    /// When an expert was last asked for or something arrived, and when the process last did anything.
    progress_at: Instant,
    alive_at: Instant,
}

impl Ledger {
    pub fn new(now: Sample) -> Self {
        Self {
            phases: BTreeMap::new(),
            passes: Vec::new(),
            latest: None,
            settled: now,
            stall_ns: stall_ns(&now.stats),
            progress_at: now.at,
            alive_at: now.at,
        }
    }

    /// With no `phase`, it is a few tokens: generation if it follows another pass at once, and otherwise a prompt.
    pub fn begin(&mut self, thread: ThreadId, phase: Option<Phase>, tokens: u64, now: Sample) {
        self.end(thread, now);
        let is_first = self.passes.is_empty();
        let follows = self.latest.is_some_and(|(took, ended)| now.at - ended <= took.min(MAX_GAP));
        let phase = phase.unwrap_or(if follows { Phase::Generation } else { Phase::Prompts });
        // The logits and the sampling lie between two passes, and are part of a token's time.
        if !(is_first && follows && phase == Phase::Generation) {
            self.settle(now);
        }
        self.passes.push(Pass { thread, phase, tokens, started: now.at });
        self.settle(now);
        (self.progress_at, self.alive_at) = (now.at, now.at);
    }

    /// Ends the thread's pass, if it has one.
    pub fn end(&mut self, thread: ThreadId, now: Sample) {
        let Some(index) = self.passes.iter().position(|pass| pass.thread == thread) else { return };
        self.settle(now);
        let Pass { phase, tokens, started, .. } = self.passes.swap_remove(index);
        self.latest = Some((now.at - started, now.at));
        let [total, before, window] = self.phases.entry(phase).or_default();
        for work in [total, &mut *window] {
            work.tokens += tokens;
            work.token_seconds = work.seconds;
        }
        if window.seconds >= WINDOW.as_secs_f64() {
            *before = std::mem::take(window);
        }
    }

    /// Brings the passes under way up to date. The process has used `processor_time` in the last `interval`.
    pub fn tick(&mut self, now: Sample, processor_time: Duration, interval: Duration) {
        if self.passes.is_empty() {
            return;
        }
        let has_progressed = progress(&now.stats) != progress(&self.settled.stats);
        if has_progressed || !now.is_waiting {
            self.progress_at = now.at;
        }
        if has_progressed || now.is_waiting || processor_time >= interval / IDLE_CORE_PARTS {
            self.alive_at = now.at;
            self.settle(now);
        } else {
            self.settled = now;
            if now.at - self.alive_at >= ABANDONED_AFTER {
                self.passes.clear();
            }
        }
    }

    /// Shares all since the last sample equally among the passes under way.
    fn settle(&mut self, now: Sample) {
        let before = std::mem::replace(&mut self.settled, now);
        let (elapsed, passes) = (now.at - before.at, self.passes.len() as u64);
        if passes == 0 {
            self.stall_ns = stall_ns(&now.stats);
            return;
        }
        let is_blocked =
            before.is_waiting && now.is_waiting && progress(&now.stats) == progress(&before.stats);
        let least_ns = if is_blocked { elapsed.as_nanos() as u64 } else { 0 };
        let stalled_ns = stall_ns(&now.stats).saturating_sub(self.stall_ns).max(least_ns);
        self.stall_ns += stalled_ns;
        for (index, pass) in (0..).zip(&self.passes) {
            // The remainders go to the last passes.
            let part = |count: fn(&Stats) -> u64| (count(&now.stats) - count(&before.stats) + index) / passes;
            let work = Work {
                seconds: elapsed.as_secs_f64() / passes as f64,
                // The statistics add up the threads' waits, so this is a mean, and then a part of it.
                stalled_seconds: stalled_ns as f64 / 1e9 / (passes * passes) as f64,
                expert_requests: part(|stats| stats.expert_requests),
                expert_misses: part(|stats| stats.expert_misses),
                expert_evictions: part(|stats| stats.expert_evictions),
                bytes_read: part(|stats| stats.bytes_read),
                ..Work::default()
            };
            let [total, _, window] = self.phases.entry(pass.phase).or_default();
            *total = *total + work;
            *window = *window + work;
        }
    }

    /// What the model is doing, and for how long it has been stalled.
    pub fn state(&self, now: Instant) -> (State, Duration) {
        let waited = self.settled.at.saturating_duration_since(self.progress_at);
        // Between two tokens, no pass is under way.
        let is_sampling = self.latest.is_some_and(|(took, ended)| now - ended <= took.min(MAX_GAP));
        match self.passes.is_empty() {
            true if is_sampling => (State::Working, Duration::ZERO),
            true => (State::Idle, Duration::ZERO),
            false if waited >= STALLED_AFTER => (State::Stalled, waited),
            false => (State::Working, Duration::ZERO),
        }
    }

    pub fn accounts(&self) -> BTreeMap<Phase, Account> {
        let account = |&[total, before, window]: &Windows| Account { total, recent: before + window };
        self.phases.iter().map(|(&phase, windows)| (phase, account(windows))).collect()
    }
}

fn stall_ns(stats: &Stats) -> u64 {
    stats.expert_stall_ns + stats.row_stall_ns
}

/// It grows whenever something is asked for, or arrives.
fn progress(stats: &Stats) -> u64 {
    stats.expert_requests + stats.rows_from_cache + stats.useful_bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A ledger in virtual time.
    struct Run {
        ledger: Ledger,
        now: Sample,
    }

    impl Run {
        fn new() -> Self {
            let now = Sample { at: Instant::now(), stats: Stats::default(), is_waiting: false };
            Self { ledger: Ledger::new(now), now }
        }

        fn begin(&mut self, phase: Option<Phase>, tokens: u64) {
            self.ledger.begin(std::thread::current().id(), phase, tokens, self.now);
        }

        fn pass(&mut self, phase: Option<Phase>, tokens: u64, millis: u64, stalled_millis: u64) {
            self.begin(phase, tokens);
            self.now.stats.expert_requests += tokens;
            self.now.stats.expert_stall_ns += stalled_millis * 1_000_000;
            self.sleep(millis);
            self.ledger.end(std::thread::current().id(), self.now);
        }

        fn sleep(&mut self, millis: u64) {
            self.now.at += Duration::from_millis(millis);
        }

        /// A second in which the process computes nothing.
        fn tick(&mut self) -> State {
            self.sleep(1000);
            self.ledger.tick(self.now, Duration::ZERO, Duration::from_secs(1));
            self.ledger.state(self.now.at).0
        }

        /// Its tokens, milliseconds, and stalled milliseconds.
        fn total(&self, phase: Phase) -> [u64; 3] {
            let work = self.ledger.accounts()[&phase].total;
            [work.tokens, (work.seconds * 1e3).round() as u64, (work.stalled_seconds * 1e3).round() as u64]
        }
    }

    #[test]
    fn sampling_counts_as_computing_and_the_time_between_requests_as_nothing() {
        let mut run = Run::new();
        for _ in 0..2 {
            run.pass(None, 5, 400, 300);
            for phase in [Some(Phase::Generation), None] {
                run.sleep(10);
                run.pass(phase, 2, 90, 20);
            }
            run.sleep(500);
            assert_eq!(run.ledger.state(run.now.at).0, State::Idle);
        }
        assert_eq!(run.total(Phase::Prompts), [10, 800, 600]);
        assert_eq!(run.total(Phase::Generation), [8, 400, 80]);
    }

    #[test]
    fn a_long_wait_shows_while_it_lasts_and_counts_once() {
        let mut run = Run::new();
        run.begin(Some(Phase::Generation), 1);
        run.now.is_waiting = true;
        assert_eq!([(); 5].map(|()| run.tick()), [State::Stalled; 5]);
        assert_eq!(run.total(Phase::Generation), [0, 5000, 4000]);
        run.now.is_waiting = false;
        run.now.stats.expert_stall_ns = 5_000_000_000;
        run.now.stats.useful_bytes = 1;
        assert_eq!(run.tick(), State::Working);
        assert_eq!(run.total(Phase::Generation), [0, 6000, 5000]);
    }

    #[test]
    fn an_interrupted_pass_is_forgotten() {
        let mut run = Run::new();
        run.begin(Some(Phase::Prompts), 100);
        assert_eq!([(); 2].map(|()| run.tick()), [State::Working, State::Idle]);
        run.pass(Some(Phase::Prompts), 50, 100, 0);
        assert_eq!(run.total(Phase::Prompts), [50, 100, 0]);
    }

    #[test]
    fn the_recent_figures_forget_a_slow_start() {
        let mut run = Run::new();
        for stalled_millis in [900, 0] {
            (0..25).for_each(|_| run.pass(Some(Phase::Generation), 1, 1000, stalled_millis));
        }
        let Account { total, recent } = run.ledger.accounts()[&Phase::Generation];
        assert_eq!((total.tokens, recent.tokens, recent.stalled_share()), (50, 10, 0.0));
    }

    #[test]
    fn passes_side_by_side_share_the_time() {
        let (mut run, other) = (Run::new(), std::thread::spawn(|| {}).thread().id());
        run.ledger.begin(other, Some(Phase::Generation), 1, run.now);
        run.pass(Some(Phase::Generation), 1, 100, 100);
        run.ledger.end(other, run.now);
        assert_eq!(run.total(Phase::Generation), [2, 100, 50]);
    }
}
