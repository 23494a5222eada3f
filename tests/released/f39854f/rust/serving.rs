//! Checkpoints, rows and experts on the host.

use std::fs;
use std::os::fd::AsRawFd;
use std::time::Duration;

use understage::{
    Acquire, Backend, Buffer, CancelToken, Checkpoint, Config, DecoderKind, Device, Dtype, Engine, Error,
    ErrorKind, GateOptions, Gather, OpenOptions, Pipeline, Priority, RawBank, RawCheckpoint, RawPlane,
    RawTable, ReaderKind, Rows, Sequence, Ticket,
};

use super::model::{ALL_HEADS, EOS, Model, PLANE_BYTES, TOKENS, WIDTH, check_lease, plane, row_ids, rows};

const WITH_EXPERTS: &str = "experts = { slots = 3, cache_mib = 8 }\nrows.cache_mib = 1";

#[test]
fn a_checkpoint_says_what_it_holds() {
    let model = Model::write("checkpoint");
    let checkpoint = &model.checkpoint;
    assert_eq!(checkpoint.family(), "qwen4exp");
    assert!(checkpoint.notes().is_empty());
    assert!(!checkpoint.requires_direct_io());

    let [table] = checkpoint.tables() else { panic!("there is one table") };
    assert_eq!((table.layer(), table.rows(), table.heads(), table.width()), (1, 60, 4, WIDTH));
    assert_eq!((table.encoding(), table.vocab_size(), table.history()), ("bf16", 100, 2));
    assert_eq!([Dtype::Raw, Dtype::Bf16, Dtype::F32].map(|dtype| table.row_bytes(dtype)), [64, 64, 128]);
    let masked = Sequence::new(&[5, 99], &[41, 7]).mask(&[true, false, true, true]);
    assert_eq!(table.row_ids(&masked).unwrap(), row_ids(&[5, EOS, 41, 7], 2, &ALL_HEADS));

    let bank = &checkpoint.expert_banks()[1];
    assert_eq!((bank.layer(), bank.experts(), bank.top_k()), (2, 8, Some(2)));
    assert_eq!((bank.expert_bytes(), bank.lookup_id(7)), (3 * PLANE_BYTES, 7));
    let up = &bank.planes()[1];
    assert_eq!((up.name(), up.tensor(), up.encoding()), ("up", "blk.2.ffn_up_exps.weight", "F32"));
    assert_eq!((up.shape(), up.bytes()), (&[16, 16][..], PLANE_BYTES));
    let [chunks] = checkpoint.chunk_banks() else { panic!("there is one chunk bank") };
    assert_eq!((chunks.layer(), chunks.experts(), chunks.lookup_id(7)), (0, 4, 3));

    assert_eq!(checkpoint.external_tensors().count(), 10);
    let tensor = checkpoint.external_tensors().find(|tensor| tensor.name() == up.tensor()).unwrap();
    assert_eq!(tensor.path(), model.path);
    let stored: Vec<u8> = (0..8).flat_map(|expert| plane(2, 1, expert, false)).collect();
    let range = tensor.range();
    assert_eq!(fs::read(&model.path).unwrap()[range.start as usize..range.end as usize], stored);
}

#[test]
fn a_raw_checkpoint_serves_its_extents() {
    let model = Model::write("raw");
    let path = model.folder.join("raw.bin");
    // After three stray bytes: the E4M3 codes of 1, 2, -4 and 0, then a row of NaN, then 256 counting bytes.
    let counting: Vec<u8> = (0..=255).collect();
    fs::write(&path, [&[9, 9, 9, 0x38, 0x40, 0xC8, 0x00][..], &[0xFF; 264], &counting].concat()).unwrap();
    let bank = RawBank::new(7).top_k(1).plane(RawPlane::new("all", 32).extent(&path, 271 + 128, 4));
    let checkpoint = RawCheckpoint::new()
        .table(RawTable::new(3, 2).encoding("e4m3").scale(0.5).extent(&path, 3, 2))
        .table(RawTable::new(4, 264).encoding("e4m3_e8m0_32_row264").extent(&path, 7, 1))
        .table(RawTable::new(5, 16).extent(&path, 271 + 64, 4).extent(&path, 271, 4))
        .bank(bank)
        .open()
        .unwrap();
    assert_eq!(checkpoint.family(), "raw");
    assert_eq!(checkpoint.expert_banks()[0].top_k(), Some(1));
    let engine = Engine::open(&checkpoint, &Config::from_toml(WITH_EXPERTS).unwrap()).unwrap();

    let mut out = [0; 16];
    engine.rows(&Rows::new(0, &[1, 0], Dtype::F32), &mut out).unwrap();
    assert_eq!(out, [-2.0, 0.0, 0.5, 1.0].map(f32::to_le_bytes).as_flattened());
    let invalid = engine.rows(&Rows::new(1, &[0], Dtype::Bf16), &mut [0; 512]).unwrap_err();
    assert_eq!(invalid.kind(), ErrorKind::InvalidRow);
    engine.rows(&Rows::new(2, &[5], Dtype::Raw), &mut out).unwrap();
    assert_eq!(out, counting[16..32]);

    let lease = engine.acquire(&Acquire::new(7, &[3])).unwrap();
    assert_eq!(lease.planes(lease.slots()[0]).unwrap()[0].as_slice(), Some(&counting[224..]));
}

#[test]
fn an_engine_opens_as_planned_in_the_callers_memory() {
    let model = Model::write("opening");
    let config = Config::from_toml(
        "backend = 'pinned'
        memory.lock = false
        rows.decoder = 'scalar'
        io = { reader = 'pread', direct = 'off' }
        experts = { slots = 3, cache_mib = 8 }",
    )
    .unwrap();
    let plan = Engine::plan(&model.checkpoint, &config).unwrap();
    let planned: u64 = plan.host.iter().map(|(_, bytes)| bytes).sum();
    assert!(plan.refusal.is_none() && plan.device.is_empty());
    assert!(planned > 0 && plan.usable_host_bytes.is_none_or(|usable| planned <= usable));
    assert_eq!(plan.slot_arrays.len(), 9);

    let token = CancelToken::new();
    let memory: Vec<Buffer> = plan.slot_arrays.iter().map(|array| vec![0; array.bytes].into()).collect();
    let addresses: Vec<usize> = memory.iter().map(Buffer::address).collect();
    let mut last_report = None;
    let mut report = |done, total| last_report = Some([done, total]);
    let options = OpenOptions::new().cancel_on(&token).progress(&mut report).slot_memory(memory);
    let engine = Engine::open_with(&model.checkpoint, &config, options).unwrap();
    assert_eq!(last_report, Some([3840, 3840]));
    assert_eq!(engine.checkpoint().family(), "qwen4exp");

    let info = engine.info();
    assert_eq!((info.device, info.backend), (Device::Host, Backend::Pinned));
    assert_eq!((info.reader, info.decoder), (ReaderKind::Pread, DecoderKind::Scalar));
    assert_eq!((info.direct_io, info.device_bytes, info.cache_bytes), (false, 0, 0));
    assert!(info.alignment.is_power_of_two() && info.host_bytes > 0);
    assert_eq!(info.slot_arrays.iter().map(|array| array.address).collect::<Vec<_>>(), addresses);

    let lease = engine.acquire(&Acquire::new(2, &[6])).unwrap();
    check_lease(&lease, 2, false);
    let slot = lease.slots()[0];
    let down = info.slot_arrays.iter().find(|array| array.layers == [2] && array.plane == 2).unwrap();
    assert_eq!((down.chunk_experts, down.slots, down.bytes), (false, 3, 3 * PLANE_BYTES));
    assert_eq!(lease.planes(slot).unwrap()[2].address(), down.address + slot as usize * PLANE_BYTES);

    token.clone().cancel();
    assert!(token.is_cancelled());
    let cancelled = Engine::open_with(&model.checkpoint, &config, OpenOptions::default().cancel_on(&token));
    assert_eq!(cancelled.unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn tokens_give_their_rows() {
    let model = Model::write("gather");
    let engine = model.open(WITH_EXPERTS);
    let sequences = [Sequence::new(&[], &TOKENS[..3]), Sequence::new(&TOKENS[..3], &TOKENS[3..])];
    for dtype in [Dtype::Raw, Dtype::Bf16, Dtype::F32] {
        let gather = Gather::new(&sequences, dtype).priority(Priority::Prefill);
        let mut out = vec![0; engine.gather_len(&gather).unwrap()];
        engine.gather(&gather, &mut out).unwrap();
        assert_eq!(out, rows(&row_ids(&TOKENS, 0, &ALL_HEADS), dtype));
    }
    let stats = engine.stats();
    assert!(stats.reads > 0 && stats.bytes_read > stats.reads && stats.rows_from_cache > 0);
    assert_eq!(stats.keep_alive_reads, 0);
    let profile = engine.profile();
    let hasher = profile.iter().find(|stage| stage.actor == "hasher").unwrap();
    assert!(hasher.wait.count() >= 3);
    assert!(hasher.service.mean() <= hasher.service.quantile(1.0));

    // Each token's 128 bytes are followed by 4 that must be left alone.
    let step = [Sequence::new(&TOKENS[..5], &TOKENS[5..])];
    let gather = Gather::new(&step, Dtype::Bf16).tables(&[0]).heads(&[3, 0]).stride(132);
    let packed = rows(&row_ids(&TOKENS, 5, &[3, 0]), Dtype::Bf16);
    engine.hint_gather(&gather).unwrap();
    assert!(engine.completion_fd().unwrap().as_raw_fd() >= 0);
    let ticket = engine.submit_gather(&gather, Buffer::from(vec![7; 260])).unwrap();
    assert_ne!(u64::from(ticket), 0);
    let completion = engine.wait_for(Ticket::from(u64::from(ticket)), Duration::MAX).unwrap();
    assert_eq!(completion.ticket, ticket);
    assert!(completion.result.is_ok() && completion.lease.is_none());
    assert_eq!(
        completion.buffer.unwrap().into_vec().unwrap(),
        [&packed[..128], &[7; 4], &packed[128..]].concat()
    );
    assert!(engine.poll().is_none());
}

#[test]
fn ids_give_their_rows() {
    let model = Model::write("rows");
    let engine = model.open(WITH_EXPERTS);
    let request = Rows::new(0, &[59, 0, 59], Dtype::F32).priority(Priority::Decode);
    let wanted = rows(&[59, 0, 59], Dtype::F32);
    engine.hint_rows(&request).unwrap();
    let ticket = engine.submit_rows(&request, engine.buffer(wanted.len()).unwrap()).unwrap();
    let completion = engine.wait(Duration::MAX).unwrap();
    assert_eq!(completion.ticket, ticket);
    let buffer = completion.buffer.unwrap();
    assert_eq!((buffer.is_empty(), buffer.cuda_device()), (false, None));
    assert_eq!(buffer.as_slice(), Some(&wanted[..]));

    let mut own = vec![0_u8; 256 + 128];
    // SAFETY: `own` is initialised, and is not touched until the request has completed.
    let lent =
        unsafe { Buffer::from_raw_parts(own.as_mut_ptr().expose_provenance(), own.len(), Device::Host) };
    drop(engine.rows_into(&Rows::new(0, &[3, 4], Dtype::F32).stride(256), lent).unwrap());
    assert_eq!(own, [rows(&[3], Dtype::F32), vec![0; 128], rows(&[4], Dtype::F32)].concat());
}

#[test]
fn leases_hold_their_experts() {
    let model = Model::write("experts");
    let engine = model.open(WITH_EXPERTS);
    let mut slots = [-1; 3];
    let lease =
        engine.acquire_into(&Acquire::new(2, &[7, 1, 7]).priority(Priority::Decode), &mut slots).unwrap();
    assert_eq!(lease.ids(), [7, 1, 7]);
    assert_eq!(lease.slots(), slots.map(|slot| slot as u32));
    assert_eq!(lease.slot_of(0), None);
    check_lease(&lease, 2, false);
    drop(lease);
    let stats = engine.stats();
    assert_eq!((stats.expert_requests, stats.expert_misses), (2, 2));
    assert_eq!((stats.expert_staging_hits, stats.experts_read), (0, 2));

    let all = Acquire::new(2, &[0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(engine.acquire(&all).unwrap_err().kind(), ErrorKind::Capacity);
    let waves = engine.waves(&all).unwrap();
    assert_eq!(waves.resident(), [1, 7]);
    let mut served = Vec::new();
    for wave in waves {
        let lease = wave.unwrap();
        check_lease(&lease, 2, false);
        served.extend_from_slice(lease.ids());
    }
    assert_eq!(served, [1, 7, 0, 2, 3, 4, 5, 6]);

    let chunk = Acquire::new(0, &[3]).chunk_experts();
    engine.hint_experts(&chunk).unwrap();
    let ticket = engine.submit_acquire(&chunk).unwrap();
    let lease = engine.wait_for(ticket, Duration::MAX).unwrap().lease.unwrap();
    engine.close().unwrap();
    // A lease outlives its engine.
    check_lease(&lease, 0, true);
}

#[test]
fn failures_keep_their_kinds() {
    let model = Model::write("failures");
    let absent = Checkpoint::open(model.folder.join("absent.gguf")).unwrap_err();
    assert_eq!(absent.kind(), ErrorKind::Io);
    assert!(absent.to_string().contains("absent.gguf"));
    let open = |toml| Engine::open(&model.checkpoint, &Config::from_toml(toml).unwrap());
    assert_eq!(open("memory.host_budget = '1 KiB'").unwrap_err().kind(), ErrorKind::Capacity);
    assert_eq!(open("device = 'cuda:999'").unwrap_err().kind(), ErrorKind::Device);

    let mut config = Config::from_toml(WITH_EXPERTS).unwrap();
    config.pipeline = Pipeline::from_toml("driver = 'caller'\nqueues.requests = 1").unwrap();
    let engine = Engine::open(&model.checkpoint, &config).unwrap();
    assert_eq!(engine.completion_fd().unwrap_err().kind(), ErrorKind::Config);
    assert!(engine.gate(&GateOptions::new(0, 1, Dtype::F32)).is_err());

    let token = CancelToken::new();
    token.cancel();
    let mut out = [0; 256];
    let sequences = [Sequence::new(&[], &[5])];
    let gather = Gather::new(&sequences, Dtype::Raw);
    let request = Rows::new(0, &[1], Dtype::Raw);
    let acquire = Acquire::new(0, &[1]);
    assert_eq!(engine.gather(&gather.cancel_on(&token), &mut out).unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(engine.rows(&request.cancel_on(&token), &mut out).unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(engine.acquire(&acquire.cancel_on(&token)).unwrap_err().kind(), ErrorKind::Cancelled);

    let rejected = engine.submit_gather(&gather, Buffer::from(vec![7])).unwrap_err();
    assert_eq!(rejected.buffer.as_slice(), Some(&[7][..]));
    assert_eq!(rejected.to_string(), rejected.error.to_string());
    assert_eq!(Error::from(rejected).kind(), ErrorKind::Request);
    engine.submit_acquire(&acquire).unwrap();
    assert_eq!(engine.submit_acquire(&acquire).unwrap_err().kind(), ErrorKind::Busy);
    engine.wait(Duration::MAX).unwrap().result.unwrap();

    engine.verify().unwrap();
    model.checkpoint.verify().unwrap();
    fs::write(&model.path, "not a checkpoint").unwrap();
    assert_eq!(engine.verify().unwrap_err().kind(), ErrorKind::Checkpoint);
    assert_eq!(model.checkpoint.verify().unwrap_err().kind(), ErrorKind::Checkpoint);

    engine.shutdown();
    assert_eq!(engine.gather(&gather, &mut out).unwrap_err().kind(), ErrorKind::Stopped);
}
