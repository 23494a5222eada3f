//! An application's decode loop over Qwen's table: graphs of several sizes on one gate, and faulty steps.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;

use super::rig::{FAILED, Rig, UNWRITTEN, compare, expect};
use super::stand_in::{Graph, Memory, Stream};
use crate::{CancelToken, Dtype, Engine, Error, ErrorKind, Gate, GateOptions, GateStep, Sequence};

const GRAPH_TOKENS: [usize; 3] = [1, 4, MAX_TOKENS];
pub(super) const MAX_TOKENS: usize = 16;
/// The most steps that one launch may enqueue.
pub(super) const MAX_STEPS: usize = 48;
const TOKEN_BYTES: usize = MAX_TOKENS * size_of::<u32>();
const HISTORY: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Step {
    Normal,
    /// Its tokens come from the device.
    Late,
    Empty,
    /// It is submitted and never launched. A step that is submitted must follow.
    NotLaunched,
    BadToken,
    BadLateToken,
    TooManyTokens,
    Cancelled,
    /// It is launched in a graph for fewer tokens.
    Overflowing,
    /// It is launched and never submitted.
    NotSubmitted,
}

/// A step with its contents. Each token is a sequence of its own, as in a batch.
struct Drawn {
    step: Step,
    /// An index into `GRAPH_TOKENS`.
    graph: usize,
    histories: Vec<u32>,
    tokens: Vec<u32>,
}

pub(super) struct DecodeLoop<'a> {
    rig: &'a Rig,
    graphs: Vec<Graph<'a>>,
    pub gate: Gate,
    /// The first error that a submit has returned since the last check.
    reported: Cell<Option<Error>>,
    pub stream: Stream<'a>,
    /// What the graphs write.
    out: Memory<'a>,
    /// A copy of `out` after each step.
    copies: Memory<'a>,
    /// Each step's tokens, as if a kernel had sampled them.
    sampled: Memory<'a>,
    launched: Vec<Drawn>,
}

impl Step {
    fn error(self) -> Option<ErrorKind> {
        match self {
            Self::Normal | Self::Late | Self::Empty | Self::NotLaunched => None,
            Self::Cancelled => Some(ErrorKind::Cancelled),
            Self::BadToken
            | Self::BadLateToken
            | Self::TooManyTokens
            | Self::Overflowing
            | Self::NotSubmitted => Some(ErrorKind::Request),
        }
    }
}

impl<'a> DecodeLoop<'a> {
    pub fn new(
        rig: &'a Rig,
        engine: &Engine,
        change: fn(GateOptions<'static>) -> GateOptions<'static>,
    ) -> Result<Self> {
        let app = rig.app()?;
        let len = MAX_TOKENS * rig.qwen.line_bytes();
        let out = app.memory(len)?;
        let copies = app.memory(MAX_STEPS * len)?;
        let sampled = app.memory(MAX_STEPS * TOKEN_BYTES)?;
        let stream = app.stream()?;
        let gate = engine.gate(&change(GateOptions::new(0, MAX_TOKENS, Dtype::Bf16)))?;
        let capture = |&tokens| {
            stream.capture(|| {
                stream.fill(out.all(), UNWRITTEN)?;
                stream.record(&gate, out.all(), tokens, None)
            })
        };
        let graphs = GRAPH_TOKENS.iter().map(capture).collect::<crate::Result<_>>()?;
        Ok(Self {
            rig,
            graphs,
            gate,
            reported: Cell::new(None),
            stream,
            out,
            copies,
            sampled,
            launched: Vec::new(),
        })
    }

    fn draw(&self, step: Step) -> Drawn {
        let rig = self.rig;
        // A step that overflows its graph must still fit the gate, so it cannot use the largest graph.
        let graphs = if step == Step::Overflowing { GRAPH_TOKENS.len() - 1 } else { GRAPH_TOKENS.len() };
        let graph = rig.below(graphs);
        let count = match step {
            Step::Empty | Step::NotSubmitted => 0,
            Step::TooManyTokens => MAX_TOKENS + 1,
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
        let is_late = matches!(step, Step::Late | Step::BadLateToken);
        let cancel = CancelToken::new();
        let pairs = histories.chunks(HISTORY).zip(tokens.chunks(1));
        let sequences: Vec<_> = pairs
            .map(|(history, token)| Sequence::new(history, if is_late { &[0] } else { token }))
            .collect();
        let mut request = GateStep::new(&sequences).cancel_on(&cancel);
        if is_late {
            self.stream.send_late_tokens(self.sampled.all().nth(index, TOKEN_BYTES), &self.gate)?;
            request = request.late_tokens();
        }
        if *step == Step::Cancelled {
            cancel.cancel();
        }
        let outcome = self.gate.submit(self.stream.raw(), &request);
        if matches!(step, Step::BadToken | Step::TooManyTokens) {
            expect(outcome.clone(), Some(ErrorKind::Request), "a submit")?;
        }
        self.reported.set(self.reported.take().or(outcome.err()));
        Ok(())
    }

    /// The first failure since this was last called, whether a submit or the gate's check reports it.
    pub fn check(&self) -> crate::Result<()> {
        self.reported.take().map_or(Ok(()), Err).and(self.gate.check())
    }

    pub fn close(self) -> crate::Result<()> {
        drop(self.graphs);
        self.gate.close()
    }

    /// Enqueues the steps behind a kernel that runs for `stall`, and waits for none of them.
    pub fn launch(&mut self, steps: &[Step], stall: Duration) -> Result<()> {
        self.launched = steps.iter().map(|&step| self.draw(step)).collect();
        let Self { stream, out, copies, sampled, .. } = &*self;
        let padded = |drawn: &'_ Drawn| {
            (0..MAX_TOKENS).map(|at| drawn.tokens.get(at).map_or(0, |&id| id)).collect::<Vec<_>>()
        };
        stream.write_words(&self.launched.iter().flat_map(padded).collect::<Vec<_>>(), sampled.all())?;
        stream.stall(stall)?;
        for (index, drawn) in self.launched.iter().enumerate() {
            if drawn.step != Step::NotSubmitted {
                self.submit(index, drawn)?;
            }
            if drawn.step != Step::NotLaunched {
                stream.replay(&self.graphs[drawn.graph])?;
                stream.copy(out.all(), copies.all().nth(index, MAX_TOKENS * self.rig.qwen.line_bytes()))?;
            }
        }
        Ok(())
    }

    /// Waits, and compares each replay with the oracle. With `may_fail`, NaNs may stand in for a step's
    /// rows, and it returns how often they did.
    pub fn compare(&self, may_fail: bool) -> Result<usize> {
        let model = &self.rig.qwen;
        let mut failures = 0;
        let len = MAX_TOKENS * model.line_bytes();
        let copies = self.stream.read(self.copies.all().part(0, self.launched.len() * len))?;
        for (Drawn { step, graph, histories, tokens }, served) in self.launched.iter().zip(copies.chunks(len))
        {
            let written = GRAPH_TOKENS[*graph] * model.line_bytes();
            let mut expected = Vec::new();
            let has_rows = matches!(step, Step::Normal | Step::Late | Step::Overflowing);
            let has_failed = has_rows && may_fail && served[..written].iter().all(|&byte| byte == FAILED);
            failures += usize::from(has_failed);
            if has_failed || (!has_rows && step.error().is_some()) {
                expected.resize(written, FAILED);
            } else if has_rows {
                for (history, token) in histories.chunks(HISTORY).zip(tokens.chunks(1)) {
                    expected.extend(model.rows(history, token)?);
                }
            }
            expected.resize(written, 0);
            expected.resize(len, UNWRITTEN);
            if *step != Step::NotLaunched {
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
        // Report an unexpected error of the gate first, because it would also explain wrong rows.
        expect(self.check(), self.launched.iter().find_map(|drawn| drawn.step.error()), "the gate's check")?;
        compared.map(drop)
    }

    pub fn run(&mut self, steps: &[Step]) -> Result<()> {
        self.launch(steps, Duration::ZERO)?;
        self.finish()
    }

    /// Launches runs of up to eight steps, until there have been `replays` replays. Every fourth run also
    /// gets one unusual or faulty step.
    pub fn run_many(&mut self, replays: usize) -> Result<String> {
        use Step::*;
        let faults = [BadToken, Cancelled, Empty, NotLaunched, Overflowing, BadLateToken, TooManyTokens];
        let rig = self.rig;
        let mut done = 0;
        let mut injected = 0;
        for run in 0.. {
            if done >= replays {
                break;
            }
            let mut steps: Vec<_> =
                (0..=rig.below(8)).map(|_| if rig.below(4) == 0 { Late } else { Normal }).collect();
            if run % 4 == 0 {
                steps.insert(rig.below(steps.len()), faults[injected % faults.len()]);
                injected += 1;
            }
            self.run(&steps)?;
            done += steps.iter().filter(|&&step| step != NotLaunched).count();
        }
        Ok(format!("{done} replays in graphs for {GRAPH_TOKENS:?} tokens, with {injected} injected faults"))
    }
}
