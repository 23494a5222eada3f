//! Tracing, which also gives the tests a way to make an actor panic. Workers see only a global
//! subscriber, so each test has a process of its own.

use std::collections::BTreeSet;
use std::sync::Mutex;

use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::set_global_default;
use tracing::{Event, Metadata, Subscriber};
use understage::{Acquire, Dtype, ErrorKind, Gather, Pipeline, Sequence};

use crate::queue::submit;
use crate::support::{Model, WAIT, config, deployments, distinct_tokens, rerun_in_child, wait_until};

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
    static SEEN: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    if rerun_in_child(|child| child) {
        return;
    }
    set_global_default(OnSpan(|name| SEEN.lock().unwrap().extend([name]))).unwrap();
    let model = Model::unaligned();
    let engine = model.engine(&config(Pipeline::staged(), 1));
    engine.gather(&Gather::new(&[Sequence::new(&[], &[7])], Dtype::Raw), &mut [0; 48 * 264]).unwrap();
    engine.acquire(&Acquire::new(0, &[1])).unwrap();
    assert_eq!(
        *SEEN.lock().unwrap(),
        ["acquire", "batch", "decode", "dedupe", "hash", "load", "read", "upload"].into()
    );
}

#[test]
fn the_profile_counts_what_each_actor_served() {
    let model = Model::unaligned();
    let engine = model.engine(&config(Pipeline::staged(), 3));
    engine.gather(&Gather::new(&[Sequence::new(&[], &[7])], Dtype::Raw), &mut [0; 48 * 264]).unwrap();
    engine.acquire(&Acquire::new(0, &[1, 2, 3])).unwrap();
    let stages = engine.profile();
    assert_eq!(
        stages.iter().map(|stage| (stage.actor, stage.service.count())).collect::<Vec<_>>(),
        [("hasher", 2), ("deduper", 4), ("lease-keeper", 1), ("reader", 5), ("decoder", 2), ("uploader", 3)]
    );
    assert!(
        stages
            .iter()
            .all(|stage| stage.wait.count() == stage.service.count() && !stage.service.mean().is_zero())
    );
}

#[test]
fn a_panic_in_any_actor_ends_every_ticket() {
    static PLANTED: Mutex<&str> = Mutex::new("");
    if rerun_in_child(|child| child) {
        return;
    }
    set_global_default(OnSpan(|name| {
        let planted = *PLANTED.lock().unwrap();
        assert_ne!(name, planted, "planted");
    }))
    .unwrap();
    let model = Model::unaligned();
    let text = distinct_tokens(300);
    let prompt = [Sequence::new(&[], &text)];
    let gather = Gather::new(&prompt, Dtype::Raw);
    for config in deployments(8) {
        for span in ["hash", "dedupe", "read", "decode", "load", "upload"] {
            *PLANTED.lock().unwrap() = "";
            let engine = model.engine(&config);
            let tickets = [0, 1].map(|_| submit(&engine, &gather));
            *PLANTED.lock().unwrap() = span;
            let acquired = engine.acquire(&Acquire::new(0, &[1, 2]));
            let error =
                acquired.and_then(|_| engine.gather(&gather, &mut vec![0; 300 * 48 * 264])).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Stopped);
            for ticket in tickets {
                let completion = engine.wait_for(ticket, WAIT).unwrap();
                assert!(completion.result.err().is_none_or(|error| error.to_string().contains("panicked")));
                assert_eq!(completion.buffer.unwrap().len(), 300 * 48 * 264);
            }
            // The actor's current request fails as the panic unwinds. The engine gets the panic's
            // message a moment later.
            wait_until("later requests fail with the panic's message", || {
                let outcome = engine.gather(&gather, &mut vec![0; 300 * 48 * 264]);
                outcome.is_err_and(|error| {
                    error.kind() == ErrorKind::Stopped && error.to_string().contains("planted")
                })
            });
            engine.close().unwrap();
        }
    }
}
