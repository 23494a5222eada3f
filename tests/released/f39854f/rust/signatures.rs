//! Every public type, method, field, variant and trait impl, with its exact type. Compiling is the check.

#![allow(dead_code, clippy::type_complexity)]

use std::ffi::c_void;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use understage::{
    Acquire, Backend, Buffer, CancelToken, Checkpoint, Completion, Config, CudaStream, DecoderKind, Device,
    DirectIo, Dtype, Engine, EngineInfo, Error, ErrorKind, ExpertBank, ExpertConfig, ExternalTensor, Gate,
    GateOptions, GateStep, Gather, Histogram, IoConfig, Lease, MemoryConfig, MemoryPlan, OpenOptions,
    Pipeline, Plane, Policy, Priority, RawBank, RawCheckpoint, RawPlane, RawTable, ReaderKind, Rejected,
    Result, RowConfig, Rows, Sequence, Sharing, SlotArray, StageProfile, Stats, Table, Ticket, Waves,
};

trait AllAuto: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe {}
impl<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe> AllAuto for T {}

macro_rules! implements {
    ($type:ty: $($bounds:tt)+) => {{
        fn check<T: $($bounds)+>() {}
        check::<$type>();
    }};
}

fn traits() {
    implements!(Acquire<'static>: AllAuto + Debug + Clone + Copy);
    implements!(Backend: AllAuto + Debug + Clone + Copy + Default + PartialEq + Eq + DeserializeOwned + FromStr<Err = Error> + Display);
    implements!(Buffer: Send + Sync + Unpin + From<Vec<u8>> + Debug);
    implements!(CancelToken: AllAuto + Debug + Clone + Default);
    implements!(Checkpoint: AllAuto + Debug + Clone);
    implements!(Completion: Send + Sync + Unpin + Debug);
    implements!(Config: AllAuto + Debug + Clone + Default + PartialEq);
    implements!(CudaStream: AllAuto + Debug + Clone + Copy + PartialEq + Eq);
    implements!(DecoderKind: AllAuto + Debug + Clone + Copy + Default + PartialEq + Eq + DeserializeOwned + Display);
    implements!(Device: AllAuto + Debug + Clone + Copy + Default + PartialEq + Eq + FromStr<Err = Error> + Display);
    implements!(DirectIo: AllAuto + Debug + Clone + Copy + Default + PartialEq + Eq + DeserializeOwned);
    implements!(Dtype: AllAuto + Debug + Clone + Copy + PartialEq + Eq + Hash);
    implements!(Engine: Send + Sync + Unpin + Debug);
    implements!(EngineInfo: AllAuto + Debug + Clone);
    implements!(Error: AllAuto + From<Rejected> + Debug + Clone + Display + std::error::Error);
    implements!(ErrorKind: AllAuto + Debug + Clone + Copy + PartialEq + Eq + Hash);
    implements!(ExpertBank: AllAuto + Debug);
    implements!(ExpertConfig: AllAuto + Debug + Clone + PartialEq + DeserializeOwned);
    implements!(ExternalTensor<'static>: AllAuto + Debug + Clone + Copy);
    implements!(Gate: Send + Sync + Unpin + Debug);
    implements!(GateOptions<'static>: AllAuto + Debug + Clone + Copy);
    implements!(GateStep<'static>: AllAuto + Debug + Clone + Copy);
    implements!(Gather<'static>: AllAuto + Debug + Clone + Copy);
    implements!(Histogram: AllAuto + Clone + Debug);
    implements!(IoConfig: AllAuto + Debug + Clone + PartialEq + DeserializeOwned + Default);
    implements!(Lease: Send + Sync + Unpin + Debug);
    implements!(MemoryConfig: AllAuto + Debug + Clone + PartialEq + DeserializeOwned + Default);
    implements!(MemoryPlan: AllAuto + Debug + Clone);
    implements!(OpenOptions<'static>: Unpin + Default + Debug);
    implements!(Pipeline: AllAuto + Debug + Clone + PartialEq + Default);
    implements!(Plane: AllAuto + Debug);
    implements!(Policy: AllAuto + Debug + Clone + Copy + Default + PartialEq + Eq + DeserializeOwned + FromStr<Err = Error>);
    implements!(Priority: AllAuto + Debug + Clone + Copy + PartialEq + Eq + Hash);
    implements!(RawBank: AllAuto + Debug + Clone);
    implements!(RawCheckpoint: AllAuto + Debug + Clone + Default);
    implements!(RawPlane: AllAuto + Debug + Clone);
    implements!(RawTable: AllAuto + Debug + Clone);
    implements!(ReaderKind: AllAuto + Debug + Clone + Copy + Default + PartialEq + Eq + DeserializeOwned + Display);
    implements!(Rejected: Send + Sync + Unpin + Debug + Display + std::error::Error + Into<Error>);
    implements!(RowConfig: AllAuto + Debug + Clone + PartialEq + DeserializeOwned + Default);
    implements!(Rows<'static>: AllAuto + Debug + Clone + Copy);
    implements!(Sequence<'static>: AllAuto + Debug + Clone + Copy);
    implements!(Sharing: AllAuto + Debug + Clone + Copy + Default + PartialEq + Eq + DeserializeOwned + FromStr<Err = Error>);
    implements!(SlotArray: AllAuto + Debug + Clone + PartialEq + Eq);
    implements!(StageProfile: AllAuto + Debug + Clone);
    implements!(Stats: AllAuto + Debug + Clone + Copy + PartialEq);
    implements!(Table: AllAuto + Debug);
    implements!(Ticket: AllAuto + Debug + Clone + Copy + PartialEq + Eq + Hash + PartialOrd + Ord + Into<u64> + From<u64>);
    implements!(Waves<'static>: Send + Sync + Unpin + Iterator<Item = Result<Lease>> + Debug);
}

fn methods<'a>(_: &'a ()) {
    let _: fn(u32, &'a [u32]) -> Acquire<'a> = Acquire::new;
    let _: fn(Acquire<'a>) -> Acquire<'a> = Acquire::chunk_experts;
    let _: fn(Acquire<'a>, Priority) -> Acquire<'a> = Acquire::priority;
    let _: fn(Acquire<'a>, &'a CancelToken) -> Acquire<'a> = Acquire::cancel_on;

    let _: unsafe fn(usize, usize, Device) -> Buffer = Buffer::from_raw_parts;
    let _: fn(&Buffer) -> usize = Buffer::len;
    let _: fn(&Buffer) -> bool = Buffer::is_empty;
    let _: fn(&Buffer) -> usize = Buffer::address;
    let _: fn(&Buffer) -> Option<usize> = Buffer::cuda_device;
    let _: for<'s> fn(&'s Buffer) -> Option<&'s [u8]> = Buffer::as_slice;
    let _: fn(&Buffer, usize, &mut [u8]) -> Result<()> = Buffer::read;
    let _: fn(Buffer) -> Result<Vec<u8>> = Buffer::into_vec;

    let _: fn() -> CancelToken = CancelToken::new;
    let _: fn(&CancelToken) = CancelToken::cancel;
    let _: fn(&CancelToken) -> bool = CancelToken::is_cancelled;

    let _: fn(PathBuf) -> Result<Checkpoint> = Checkpoint::open;
    let _: fn(&Checkpoint) -> Result<()> = Checkpoint::verify;
    let _: for<'s> fn(&'s Checkpoint) -> &'s str = Checkpoint::family;
    let _: for<'s> fn(&'s Checkpoint) -> &'s [Table] = Checkpoint::tables;
    let _: for<'s> fn(&'s Checkpoint) -> &'s [ExpertBank] = Checkpoint::expert_banks;
    let _: for<'s> fn(&'s Checkpoint) -> &'s [ExpertBank] = Checkpoint::chunk_banks;
    let _: for<'s> fn(&'s Checkpoint) -> &'s [String] = Checkpoint::notes;
    let _: fn(&Checkpoint) -> bool = Checkpoint::requires_direct_io;

    let _: fn(PathBuf) -> Result<Config> = Config::load;
    let _: fn(&str) -> Result<Config> = Config::from_toml;

    let _: unsafe fn(*mut c_void) -> CudaStream = CudaStream::from_raw;

    let _: fn(&Engine, &Acquire<'_>) -> Result<Ticket> = Engine::submit_acquire;
    let _: fn(&Engine, &Acquire<'_>) -> Result<Lease> = Engine::acquire;
    let _: fn(&Engine, &Acquire<'_>, &mut [i32]) -> Result<Lease> = Engine::acquire_into;
    let _: fn(&Engine, &Acquire<'_>, &mut Buffer, CudaStream) -> Result<Lease> = Engine::acquire_on;
    let _: for<'s> fn(&'s Engine, &Acquire<'_>) -> Result<Waves<'s>> = Engine::waves;
    let _: fn(&Engine, &Acquire<'_>) -> Result<()> = Engine::hint_experts;
    let _: fn(&Engine, &GateOptions<'_>) -> Result<Gate> = Engine::gate;
    let _: fn(&Engine, &Gather<'_>) -> Result<usize> = Engine::gather_len;
    let _: fn(&Engine, &Gather<'_>, Buffer) -> Result<Ticket, Rejected> = Engine::submit_gather;
    let _: fn(&Engine, &Rows<'_>, Buffer) -> Result<Ticket, Rejected> = Engine::submit_rows;
    let _: fn(&Engine, &Gather<'_>, &mut [u8]) -> Result<()> = Engine::gather;
    let _: fn(&Engine, &Rows<'_>, &mut [u8]) -> Result<()> = Engine::rows;
    let _: fn(&Engine, &Gather<'_>, Buffer) -> Result<Buffer, Rejected> = Engine::gather_into;
    let _: fn(&Engine, &Rows<'_>, Buffer) -> Result<Buffer, Rejected> = Engine::rows_into;
    let _: fn(&Engine, &Gather<'_>) -> Result<()> = Engine::hint_gather;
    let _: fn(&Engine, &Rows<'_>) -> Result<()> = Engine::hint_rows;
    let _: fn(&Checkpoint, &Config) -> Result<Engine> = Engine::open;
    let _: fn(&Checkpoint, &Config, OpenOptions<'_>) -> Result<Engine> = Engine::open_with;
    let _: fn(&Checkpoint, &Config) -> Result<MemoryPlan> = Engine::plan;
    let _: fn(&Engine) -> Result<()> = Engine::verify;
    let _: for<'s> fn(&'s Engine) -> &'s Checkpoint = Engine::checkpoint;
    let _: for<'s> fn(&'s Engine) -> &'s EngineInfo = Engine::info;
    let _: fn(&Engine) -> Stats = Engine::stats;
    let _: fn(&Engine) -> Vec<StageProfile> = Engine::profile;
    let _: fn(&Engine, usize) -> Result<Buffer> = Engine::buffer;
    let _: fn(&Engine) -> Option<Completion> = Engine::poll;
    let _: fn(&Engine, Duration) -> Option<Completion> = Engine::wait;
    let _: fn(&Engine, Ticket, Duration) -> Option<Completion> = Engine::wait_for;
    let _: for<'s> fn(&'s Engine) -> Result<BorrowedFd<'s>> = Engine::completion_fd;
    let _: fn(&Engine) = Engine::shutdown;
    let _: fn(Engine) -> Result<()> = Engine::close;

    let _: fn(&Error) -> ErrorKind = Error::kind;

    let _: fn(&ExpertBank) -> u32 = ExpertBank::layer;
    let _: fn(&ExpertBank) -> u32 = ExpertBank::experts;
    let _: fn(&ExpertBank) -> Option<u32> = ExpertBank::top_k;
    let _: fn(&ExpertBank, u32) -> u32 = ExpertBank::lookup_id;
    let _: for<'s> fn(&'s ExpertBank) -> &'s [Plane] = ExpertBank::planes;
    let _: fn(&ExpertBank) -> usize = ExpertBank::expert_bytes;

    let _: fn(usize, u64) -> ExpertConfig = ExpertConfig::new;

    let _: fn(&ExternalTensor<'a>) -> &'a str = ExternalTensor::name;
    let _: fn(&ExternalTensor<'a>) -> &'a Path = ExternalTensor::path;
    let _: fn(&ExternalTensor<'a>) -> Range<u64> = ExternalTensor::range;

    let _: unsafe fn(&Gate, CudaStream, &Buffer, usize, Option<usize>) -> Result<()> = Gate::record;
    let _: fn(&Gate, CudaStream, &GateStep<'_>) -> Result<()> = Gate::submit;
    let _: fn(&Gate) -> Result<()> = Gate::check;
    let _: fn(&Gate) -> usize = Gate::late_tokens;
    let _: fn(&Gate) -> bool = Gate::waits_on_gpu;

    let _: fn(usize, usize, Dtype) -> GateOptions<'a> = GateOptions::new;
    let _: fn(GateOptions<'a>, &'a [usize]) -> GateOptions<'a> = GateOptions::heads;
    let _: fn(GateOptions<'a>, Duration) -> GateOptions<'a> = GateOptions::timeout;
    let _: fn(GateOptions<'a>) -> GateOptions<'a> = GateOptions::fill_before_launch;

    let _: fn(&'a [Sequence<'a>]) -> GateStep<'a> = GateStep::new;
    let _: fn(GateStep<'a>) -> GateStep<'a> = GateStep::late_tokens;
    let _: fn(GateStep<'a>, &'a CancelToken) -> GateStep<'a> = GateStep::cancel_on;

    let _: fn(&'a [Sequence<'a>], Dtype) -> Gather<'a> = Gather::new;
    let _: fn(Gather<'a>, &'a [usize]) -> Gather<'a> = Gather::tables;
    let _: fn(Gather<'a>, &'a [usize]) -> Gather<'a> = Gather::heads;
    let _: fn(Gather<'a>, usize) -> Gather<'a> = Gather::stride;
    let _: fn(Gather<'a>, Priority) -> Gather<'a> = Gather::priority;
    let _: fn(Gather<'a>, &'a CancelToken) -> Gather<'a> = Gather::cancel_on;
    let _: fn(Gather<'a>, CudaStream) -> Gather<'a> = Gather::on_stream;

    let _: fn(&Histogram) -> u64 = Histogram::count;
    let _: fn(&Histogram) -> Duration = Histogram::mean;
    let _: fn(&Histogram, f64) -> Duration = Histogram::quantile;

    let _: for<'s> fn(&'s Lease) -> &'s [u32] = Lease::ids;
    let _: for<'s> fn(&'s Lease) -> &'s [u32] = Lease::slots;
    let _: fn(&Lease, u32) -> Option<u32> = Lease::slot_of;
    let _: for<'s> fn(&'s Lease, u32) -> Option<&'s [Buffer]> = Lease::planes;
    let _: fn(Lease, CudaStream) -> Result<()> = Lease::release_on;

    let _: fn() -> OpenOptions<'a> = OpenOptions::new;
    let _: fn(OpenOptions<'a>, &'a CancelToken) -> OpenOptions<'a> = OpenOptions::cancel_on;
    let _: fn(OpenOptions<'a>, &'a mut dyn FnMut(u64, u64)) -> OpenOptions<'a> = OpenOptions::progress;
    let _: unsafe fn(OpenOptions<'a>, *mut c_void) -> OpenOptions<'a> = OpenOptions::cuda_context;
    let _: fn(OpenOptions<'a>, Vec<Buffer>) -> OpenOptions<'a> = OpenOptions::slot_memory;

    let _: fn() -> Pipeline = Pipeline::inline;
    let _: fn() -> Pipeline = Pipeline::fused;
    let _: fn() -> Pipeline = Pipeline::staged;
    let _: fn(PathBuf) -> Result<Pipeline> = Pipeline::load;
    let _: fn(&str) -> Result<Pipeline> = Pipeline::from_toml;
    let _: for<'s> fn(&'s Pipeline) -> &'s str = Pipeline::name;

    let _: for<'s> fn(&'s Plane) -> &'s str = Plane::name;
    let _: for<'s> fn(&'s Plane) -> &'s str = Plane::tensor;
    let _: for<'s> fn(&'s Plane) -> &'s str = Plane::encoding;
    let _: for<'s> fn(&'s Plane) -> &'s [u64] = Plane::shape;
    let _: fn(&Plane) -> usize = Plane::bytes;

    let _: fn(u32) -> RawBank = RawBank::new;
    let _: fn(RawBank, u32) -> RawBank = RawBank::top_k;
    let _: fn(RawBank, RawPlane) -> RawBank = RawBank::plane;

    let _: fn() -> RawCheckpoint = RawCheckpoint::new;
    let _: fn(RawCheckpoint, RawTable) -> RawCheckpoint = RawCheckpoint::table;
    let _: fn(RawCheckpoint, RawBank) -> RawCheckpoint = RawCheckpoint::bank;
    let _: fn(&RawCheckpoint) -> Result<Checkpoint> = RawCheckpoint::open;

    let _: fn(&str, usize) -> RawPlane = RawPlane::new;
    let _: fn(RawPlane, PathBuf, u64, u32) -> RawPlane = RawPlane::extent;

    let _: fn(u32, usize) -> RawTable = RawTable::new;
    let _: fn(RawTable, PathBuf, u64, u64) -> RawTable = RawTable::extent;
    let _: fn(RawTable, &str) -> RawTable = RawTable::encoding;
    let _: fn(RawTable, f32) -> RawTable = RawTable::scale;

    let _: fn(usize, &'a [u64], Dtype) -> Rows<'a> = Rows::new;
    let _: fn(Rows<'a>, usize) -> Rows<'a> = Rows::stride;
    let _: fn(Rows<'a>, Priority) -> Rows<'a> = Rows::priority;
    let _: fn(Rows<'a>, &'a CancelToken) -> Rows<'a> = Rows::cancel_on;
    let _: fn(Rows<'a>, CudaStream) -> Rows<'a> = Rows::on_stream;

    let _: fn(&'a [u32], &'a [u32]) -> Sequence<'a> = Sequence::new;
    let _: fn(Sequence<'a>, &'a [bool]) -> Sequence<'a> = Sequence::mask;

    let _: fn(&Table) -> u32 = Table::layer;
    let _: fn(&Table) -> u64 = Table::rows;
    let _: fn(&Table) -> usize = Table::heads;
    let _: fn(&Table) -> usize = Table::width;
    let _: fn(&Table, Dtype) -> usize = Table::row_bytes;
    let _: for<'s> fn(&'s Table) -> &'s str = Table::encoding;
    let _: fn(&Table) -> u32 = Table::vocab_size;
    let _: fn(&Table) -> usize = Table::history;
    let _: fn(&Table, &Sequence<'_>) -> Result<Vec<u64>> = Table::row_ids;

    let _: for<'s> fn(&'s Waves<'a>) -> &'s [u32] = Waves::resident;
}

fn external_tensors(checkpoint: &Checkpoint) -> impl Iterator<Item = ExternalTensor<'_>> + Send + Sync {
    checkpoint.external_tensors()
}

fn result(plain: std::result::Result<u8, Error>, other: std::result::Result<u8, Rejected>) {
    let _: Result<u8> = plain;
    let _: Result<u8, Rejected> = other;
}

fn fields() {
    let _: fn(Completion) -> Ticket = |value| value.ticket;
    let _: fn(Completion) -> Result<()> = |value| value.result;
    let _: fn(Completion) -> Option<Buffer> = |value| value.buffer;
    let _: fn(Completion) -> Option<Lease> = |value| value.lease;

    let _: fn(Config) -> Pipeline = |value| value.pipeline;
    let _: fn(Config) -> Device = |value| value.device;
    let _: fn(Config) -> Backend = |value| value.backend;
    let _: fn(Config) -> MemoryConfig = |value| value.memory;
    let _: fn(Config) -> IoConfig = |value| value.io;
    let _: fn(Config) -> RowConfig = |value| value.rows;
    let _: fn(Config) -> Option<ExpertConfig> = |value| value.experts;

    let _: fn(EngineInfo) -> String = |value| value.pipeline;
    let _: fn(EngineInfo) -> Device = |value| value.device;
    let _: fn(EngineInfo) -> Backend = |value| value.backend;
    let _: fn(EngineInfo) -> ReaderKind = |value| value.reader;
    let _: fn(EngineInfo) -> bool = |value| value.direct_io;
    let _: fn(EngineInfo) -> usize = |value| value.alignment;
    let _: fn(EngineInfo) -> DecoderKind = |value| value.decoder;
    let _: fn(EngineInfo) -> usize = |value| value.numa_node;
    let _: fn(EngineInfo) -> u64 = |value| value.host_bytes;
    let _: fn(EngineInfo) -> u64 = |value| value.device_bytes;
    let _: fn(EngineInfo) -> u64 = |value| value.cache_bytes;
    let _: fn(EngineInfo) -> Vec<SlotArray> = |value| value.slot_arrays;
    let _: fn(EngineInfo) -> Vec<String> = |value| value.warnings;

    let _: fn(ExpertConfig) -> usize = |value| value.slots;
    let _: fn(ExpertConfig) -> u64 = |value| value.cache_mib;
    let _: fn(ExpertConfig) -> Policy = |value| value.policy;
    let _: fn(ExpertConfig) -> Sharing = |value| value.sharing;
    let _: fn(ExpertConfig) -> u64 = |value| value.host_cache_mib;

    let _: fn(IoConfig) -> ReaderKind = |value| value.reader;
    let _: fn(IoConfig) -> DirectIo = |value| value.direct;
    let _: fn(IoConfig) -> usize = |value| value.pread_threads;
    let _: fn(IoConfig) -> u64 = |value| value.min_read;
    let _: fn(IoConfig) -> u64 = |value| value.max_row_read;
    let _: fn(IoConfig) -> u64 = |value| value.max_row_gap;
    let _: fn(IoConfig) -> u64 = |value| value.expert_read;
    let _: fn(IoConfig) -> u64 = |value| value.expert_window;
    let _: fn(IoConfig) -> u64 = |value| value.keep_alive_ms;

    let _: fn(MemoryConfig) -> Option<u64> = |value| value.host_budget;
    let _: fn(MemoryConfig) -> Option<u64> = |value| value.device_budget;
    let _: fn(MemoryConfig) -> Option<usize> = |value| value.numa_node;
    let _: fn(MemoryConfig) -> bool = |value| value.lock;

    let _: fn(MemoryPlan) -> Vec<(&'static str, u64)> = |value| value.host;
    let _: fn(MemoryPlan) -> Vec<(&'static str, u64)> = |value| value.device;
    let _: fn(MemoryPlan) -> Option<u64> = |value| value.usable_host_bytes;
    let _: fn(MemoryPlan) -> Option<Error> = |value| value.refusal;
    let _: fn(MemoryPlan) -> Vec<SlotArray> = |value| value.slot_arrays;

    let _: fn(Rejected) -> Error = |value| value.error;
    let _: fn(Rejected) -> Buffer = |value| value.buffer;

    let _: fn(RowConfig) -> bool = |value| value.enabled;
    let _: fn(RowConfig) -> usize = |value| value.batch_tokens;
    let _: fn(RowConfig) -> usize = |value| value.decode_tokens;
    let _: fn(RowConfig) -> Option<u64> = |value| value.cache_mib;
    let _: fn(RowConfig) -> DecoderKind = |value| value.decoder;

    let _: fn(SlotArray) -> Vec<u32> = |value| value.layers;
    let _: fn(SlotArray) -> bool = |value| value.chunk_experts;
    let _: fn(SlotArray) -> usize = |value| value.plane;
    let _: fn(SlotArray) -> usize = |value| value.slots;
    let _: fn(SlotArray) -> usize = |value| value.bytes;
    let _: fn(SlotArray) -> usize = |value| value.address;

    let _: fn(StageProfile) -> &'static str = |value| value.actor;
    let _: fn(StageProfile) -> Histogram = |value| value.wait;
    let _: fn(StageProfile) -> Histogram = |value| value.service;

    let _: fn(Stats) -> u64 = |value| value.reads;
    let _: fn(Stats) -> u64 = |value| value.bytes_read;
    let _: fn(Stats) -> u64 = |value| value.keep_alive_reads;
    let _: fn(Stats) -> u64 = |value| value.rows_from_cache;
    let _: fn(Stats) -> u64 = |value| value.expert_requests;
    let _: fn(Stats) -> u64 = |value| value.expert_misses;
    let _: fn(Stats) -> u64 = |value| value.expert_staging_hits;
    let _: fn(Stats) -> u64 = |value| value.experts_read;
}

fn variants() {
    let _: [Backend; 2] = [Backend::Disk, Backend::Pinned];
    let _: [DecoderKind; 4] =
        [DecoderKind::Auto, DecoderKind::Scalar, DecoderKind::Avx2, DecoderKind::Avx512];
    let _: [Device; 2] = [Device::Host, Device::Cuda(0_usize)];
    let _: [DirectIo; 3] = [DirectIo::Auto, DirectIo::Required, DirectIo::Off];
    let _: [Dtype; 3] = [Dtype::Raw, Dtype::Bf16, Dtype::F32];
    let _: [ErrorKind; 11] = [
        ErrorKind::Checkpoint,
        ErrorKind::Config,
        ErrorKind::Request,
        ErrorKind::Busy,
        ErrorKind::Cancelled,
        ErrorKind::Capacity,
        ErrorKind::Io,
        ErrorKind::DirectIo,
        ErrorKind::InvalidRow,
        ErrorKind::Device,
        ErrorKind::Stopped,
    ];
    let _: [Policy; 2] = [Policy::Forecast, Policy::Lru];
    let _: [Priority; 2] = [Priority::Decode, Priority::Prefill];
    let _: [ReaderKind; 3] = [ReaderKind::Auto, ReaderKind::IoUring, ReaderKind::Pread];
    let _: [Sharing; 2] = [Sharing::Layer, Sharing::Pool];
}
