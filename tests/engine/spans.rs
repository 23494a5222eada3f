//! Tracing, which also gives the tests a way to make an actor panic.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use understage::{Acquire, Dtype, ErrorKind, Gather, Pipeline, Sequence};

use crate::queue::submit;
use crate::support::{Model, WAIT, config, distinct_tokens};

/// Calls a function with each new span's name.
struct OnSpan<F>(F);

impl<F: Fn(&'static str) + Send + Sync + 'static> Subscriber for OnSpan<F> {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.0(span.metadata().name());
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn every_stage_has_a_span() {
    let (model, names) = (Model::deepseek(), Arc::new(Mutex::new(BTreeSet::new())));
    let seen = names.clone();
    // With one subscriber, tracing asks only the thread that first reaches a span whether it is on.
    let _second = tracing::Dispatch::new(OnSpan(|_| ()));
    tracing::subscriber::with_default(OnSpan(move |name| seen.lock().unwrap().extend([name])), || {
        let engine = model.engine(&config(Pipeline::inline(), 1));
        engine.gather(&Gather::new(&[Sequence::new(&[], &[7])], Dtype::Raw), &mut [0; 48 * 264]).unwrap();
        engine.acquire(&Acquire::new(0, &[1])).unwrap();
    });
    assert_eq!(
        *names.lock().unwrap(),
        ["acquire", "batch", "decode", "dedupe", "hash", "load", "read", "upload"].into()
    );
}

#[test]
fn a_panic_in_an_actor_ends_every_ticket() {
    let (model, text) = (Model::deepseek(), distinct_tokens(3000));
    let _second = tracing::Dispatch::new(OnSpan(|_| ()));
    let engine = model.engine(&config(Pipeline::inline(), 8));
    let prompt = [Sequence::new(&[], &text)];
    let tickets = [0, 1].map(|_| submit(&engine, &Gather::new(&prompt, Dtype::Raw).tables(&[0])));
    tracing::subscriber::with_default(OnSpan(|name| assert_ne!(name, "dedupe", "planted")), || {
        let step = [Sequence::new(&[], &[7])];
        let error = engine.gather(&Gather::new(&step, Dtype::Raw), &mut [0; 48 * 264]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Stopped);
    });
    for ticket in tickets {
        let completion = engine.wait_for(ticket, WAIT).unwrap();
        assert!(completion.result.unwrap_err().to_string().contains("the deduper panicked"));
        assert_eq!(completion.buffer.unwrap().len(), 3000 * 24 * 264);
    }
    assert!(engine.acquire(&Acquire::new(0, &[1])).unwrap_err().to_string().contains("planted"));
}
