//! Where an engine's threads run, and how they share the queue with blocking callers.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use understage::{Acquire, Dtype, ErrorKind, Pipeline, Priority, Rows};

use crate::failing_reads::fetch_row;
use crate::interposed::{Interposed, with_pread};
use crate::process::library_threads;
use crate::support::{Model, WAIT, config, report_skip, rerun_in_child, wait_until};

const ACTORS: &str = r#"["hasher", "deduper", "reader", "decoder", "uploader", "lease-keeper"]"#;

fn cpus_of(thread: i32) -> Vec<usize> {
    let set = sched_getaffinity(Pid::from_raw(thread)).unwrap();
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu).unwrap()).collect()
}

#[test]
fn two_engines_are_bound_to_different_cores() {
    if rerun_in_child(|child| child) {
        return;
    }
    let cpu_count = cpus_of(0).len();
    if cpu_count < 2 {
        return report_skip("this process has only one CPU");
    }
    let model = Model::deepseek();
    let pipeline = Pipeline::from_toml(&format!("thread = [{{ actors = {ACTORS}, pin = 'core' }}]")).unwrap();
    let config = config(pipeline, 1);
    // The engines of other tests take cores too, so there may be no two free ones at first.
    wait_until("two engines get a core each", || {
        let _engines = [model.engine(&config), model.engine(&config)];
        let workers = || library_threads().into_iter().filter(|thread| thread.name == "us-worker-0");
        wait_until("the earlier engines' threads are gone", || workers().count() == 2);
        let cores: Vec<_> = workers().map(|thread| cpus_of(thread.id)).collect();
        assert!(cores.iter().all(|cpus| cpus.len() == 1), "{cores:?}");
        cores[0] != cores[1]
    });
}

#[test]
fn blocking_calls_and_waves_leave_submits_their_room() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::deepseek();
    let pipeline =
        Pipeline::from_toml(&format!("queues.requests = 3\nthread = [{{ actors = {ACTORS} }}]")).unwrap();
    let engine = model.engine(&with_pread(config(pipeline, 8)));
    let submit = || engine.submit_rows(&Rows::new(0, &[0], Dtype::Raw), vec![0; 264].into());
    let fill_the_queue = |held: Interposed| {
        let tickets = [(); 3].map(|()| submit().unwrap());
        assert_eq!(submit().unwrap_err().error.kind(), ErrorKind::Busy);
        drop(held);
        for ticket in tickets {
            engine.wait_for(ticket, WAIT).unwrap().result.unwrap();
        }
    };

    std::thread::scope(|scope| {
        let held = Interposed::holding_reads();
        for id in &[100, 200, 300] {
            scope.spawn(|| fetch_row(&model, &engine, *id).unwrap());
        }
        wait_until("three calls are blocked", || engine.stats().reads == 3);
        fill_the_queue(held);
    });

    let held = Interposed::holding_reads();
    let _waves =
        [0, 1, 2].map(|id| engine.waves(&Acquire::new(0, &[id]).priority(Priority::Decode)).unwrap());
    fill_the_queue(held);
}
