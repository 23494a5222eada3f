//! A host's decode loop over Qwen's table: graphs of several sizes on one gate, and steps that go wrong.

use std::time::Duration;

use anyhow::Result;

use super::rig::{Rig, UNWRITTEN, compare, expect};
use super::stand_in::{Graph, Memory, Stream};
use crate::{CancelToken, Dtype, Engine, ErrorKind, Gate, GateOptions, GateStep, Sequence};

const GRAPH_TOKENS: [usize; 3] = [1, 4, MOST_TOKENS];
pub(super) const MOST_TOKENS: usize = 16;
/// In one run.
pub(super) const MOST_STEPS: usize = 48;
const TOKEN_BYTES: usize = MOST_TOKENS * size_of::<u32>();
const HISTORY: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Step {
    Sound,
    /// Its tokens come from the device.
    Late,
    Empty,
    /// It is submitted and never launched. A step that is submitted must follow.
    LeftOut,
    BadToken,
    BadLateToken,
    TooManyTokens,
    Cancelled,
    /// It is launched in a graph for fewer tokens.
    Overflowing,
    /// It is launched and never submitted.
    Unannounced,
}

/// A step with its contents. Each token is a sequence of its own, as in a batch.
struct Drawn {
    step: Step,
    graph: usize,
    histories: Vec<u32>,
    tokens: Vec<u32>,
}

pub(super) struct DecodeLoop<'a> {
    rig: &'a Rig,
    graphs: Vec<Graph<'a>>,
    pub gate: Gate,
    pub stream: Stream<'a>,
    /// What the graphs write, a copy of it after each step, and the tokens that were "sampled".
    memory: [Memory<'a>; 3],
    launched: Vec<Drawn>,
}

impl Step {
    fn error(self) -> Option<ErrorKind> {
        match self {
            Self::Sound | Self::Late | Self::Empty | Self::LeftOut => None,
            Self::Cancelled => Some(ErrorKind::Cancelled),
            _ => Some(ErrorKind::Request),
        }
    }
}

impl<'a> DecodeLoop<'a> {
    pub fn new(
        rig: &'a Rig,
        engine: &Engine,
        change: fn(GateOptions<'static>) -> GateOptions<'static>,
    ) -> Result<Self> {
        let (host, len) = (rig.host()?, MOST_TOKENS * rig.qwen.line_bytes());
        let memory =
            [host.memory(len)?, host.memory(MOST_STEPS * len)?, host.memory(MOST_STEPS * TOKEN_BYTES)?];
        let (stream, out) = (host.stream()?, memory[0].all());
        let gate = engine.gate(&change(GateOptions::new(0, MOST_TOKENS, Dtype::Bf16)))?;
        let capture = |&tokens| {
            stream.capture(|| {
                stream.fill(out, UNWRITTEN)?;
                stream.record(&gate, out, tokens, None)
            })
        };
        let graphs = GRAPH_TOKENS.iter().map(capture).collect::<crate::Result<_>>()?;
        Ok(Self { rig, graphs, gate, stream, memory, launched: Vec::new() })
    }

    fn draw(&self, step: Step) -> Drawn {
        let (rig, graph) =
            (self.rig, self.rig.below(GRAPH_TOKENS.len() - usize::from(step == Step::Overflowing)));
        let count = match step {
            Step::Empty | Step::Unannounced => 0,
            Step::TooManyTokens => MOST_TOKENS + 1,
            Step::Overflowing => GRAPH_TOKENS[graph] + 1,
            _ => 1 + rig.below(GRAPH_TOKENS[graph]),
        };
        let mut tokens = rig.tokens(&rig.qwen, count);
        if matches!(step, Step::BadToken | Step::BadLateToken) {
            tokens[count - 1] = rig.qwen.vocab_size();
        }
        Drawn { step, graph, histories: rig.tokens(&rig.qwen, count * HISTORY), tokens }
    }

    fn submit(&self, index: usize, Drawn { step, histories, tokens, .. }: &Drawn) -> Result<()> {
        let (is_late, cancel) = (matches!(step, Step::Late | Step::BadLateToken), CancelToken::new());
        let pairs = histories.chunks(HISTORY).zip(tokens.chunks(1));
        let sequences: Vec<_> = pairs
            .map(|(history, token)| Sequence::new(history, if is_late { &[0] } else { token }))
            .collect();
        let mut request = GateStep::new(&sequences).cancel_on(&cancel);
        if is_late {
            self.stream.send_late_tokens(self.memory[2].all().nth(index, TOKEN_BYTES), &self.gate)?;
            request = request.late_tokens();
        }
        if *step == Step::Cancelled {
            cancel.cancel();
        }
        let refusal = matches!(step, Step::BadToken | Step::TooManyTokens).then_some(ErrorKind::Request);
        expect(self.gate.submit(self.stream.raw(), &request), refusal, "a submit")
    }

    /// Enqueues the steps behind a kernel that runs for `stall`, and waits for none of them.
    pub fn launch(&mut self, steps: &[Step], stall: Duration) -> Result<()> {
        let ([out, copies, sampled], stream) = (&self.memory, &self.stream);
        self.launched = steps.iter().map(|&step| self.draw(step)).collect();
        let padded = |drawn: &'_ Drawn| {
            (0..MOST_TOKENS).map(|at| drawn.tokens.get(at).map_or(0, |&id| id)).collect::<Vec<_>>()
        };
        stream.write_words(&self.launched.iter().flat_map(padded).collect::<Vec<_>>(), sampled.all())?;
        stream.stall(stall)?;
        for (index, drawn) in self.launched.iter().enumerate() {
            if drawn.step != Step::Unannounced {
                self.submit(index, drawn)?;
            }
            if drawn.step != Step::LeftOut {
                stream.replay(&self.graphs[drawn.graph])?;
                stream.copy(out.all(), copies.all().nth(index, MOST_TOKENS * self.rig.qwen.line_bytes()))?;
            }
        }
        Ok(())
    }

    /// Waits, and compares each replay with the oracle. With `may_fail`, zeros may stand in for a step's
    /// rows, and it returns how often they did.
    pub fn compare(&self, may_fail: bool) -> Result<usize> {
        let (model, mut failures) = (&self.rig.qwen, 0);
        let len = MOST_TOKENS * model.line_bytes();
        let copies = self.stream.read(self.memory[1].all().part(0, self.launched.len() * len))?;
        for (Drawn { step, graph, histories, tokens }, served) in self.launched.iter().zip(copies.chunks(len))
        {
            let (written, mut expected) = (GRAPH_TOKENS[*graph] * model.line_bytes(), Vec::new());
            let mut has_rows = matches!(step, Step::Sound | Step::Late | Step::Overflowing);
            if has_rows && may_fail && served[..written].iter().all(|&byte| byte == 0) {
                (has_rows, failures) = (false, failures + 1);
            }
            for (history, token) in histories.chunks(HISTORY).zip(tokens.chunks(1)).filter(|_| has_rows) {
                expected.extend(model.rows(history, token)?);
            }
            expected.resize(written, 0);
            expected.resize(len, UNWRITTEN);
            if *step != Step::LeftOut {
                let what = format_args!(
                    "a {step:?} step of {} tokens in a graph for {}",
                    tokens.len(),
                    GRAPH_TOKENS[*graph]
                );
                compare(served, &expected, what)?;
            }
        }
        Ok(failures)
    }

    /// Checks what was launched, and the gate's status. At most one step may have been meant to fail.
    pub fn finish(&self) -> Result<()> {
        let compared = self.compare(false);
        // An error that nobody asked for explains wrong rows best.
        expect(
            self.gate.check(),
            self.launched.iter().find_map(|drawn| drawn.step.error()),
            "the gate's check",
        )?;
        compared.map(drop)
    }

    pub fn run(&mut self, steps: &[Step]) -> Result<()> {
        self.launch(steps, Duration::ZERO)?;
        self.finish()
    }

    /// Runs of up to eight steps, one in four of them with a mishap, until `replays` have been launched.
    pub fn run_many(&mut self, replays: usize) -> Result<String> {
        use Step::*;
        let mishaps = [BadToken, Cancelled, Empty, LeftOut, Overflowing, BadLateToken, TooManyTokens];
        let (rig, mut done, mut injected) = (self.rig, 0, 0);
        for run in 0.. {
            if done >= replays {
                break;
            }
            let mut steps: Vec<_> =
                (0..=rig.below(8)).map(|_| if rig.below(4) == 0 { Late } else { Sound }).collect();
            if run % 4 == 0 {
                steps.insert(rig.below(steps.len()), mishaps[injected % mishaps.len()]);
                injected += 1;
            }
            self.run(&steps)?;
            done += steps.iter().filter(|&&step| step != LeftOut).count();
        }
        Ok(format!("{done} replays in graphs for {GRAPH_TOKENS:?} tokens, with {injected} mishaps"))
    }
}
