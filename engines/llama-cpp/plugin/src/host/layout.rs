//! Where ggml's private structs keep what we need. Each is a row of words, most of them pointers to functions, and
//! their order changes between versions.
//!
//! So we make a *decoy*: a struct in which every word points to a different function of ours. One of ggml's public
//! functions is given the decoy, and which of ours it calls, or returns, tells the position.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use super::{Cpu, Handle, ggml, tensor, word};

/// More words than any of the structs has.
const WORDS: usize = 48;

/// One of the structs. The entries that we do not know stay null, which ggml takes as "not offered".
#[repr(C)]
pub struct Object([usize; WORDS]);

impl Object {
    /// `entries` are positions and their words.
    pub fn new(entries: &[(usize, usize)]) -> Self {
        let mut object = Self([0; WORDS]);
        entries.iter().for_each(|&(position, word)| object.0[position] = word);
        object
    }

    /// Puts a word in one of ggml's own structs, and returns the one that was there.
    ///
    /// # Safety
    ///
    /// The struct has that position, and the word suits it.
    pub unsafe fn replace(object: Handle, position: usize, word: usize) -> usize {
        // SAFETY: the caller's promise. None of ggml's structs is constant.
        unsafe { object.cast::<usize>().add(position).replace(word) }
    }
}

/// Positions, in words.
pub struct Layout {
    /// The value of a registry's first word.
    pub api_version: usize,
    pub registry: Registry,
    pub device: Device,
    pub buffer_type: BufferType,
    pub buffer: Buffer,
    pub backend: Backend,
}

pub struct Registry {
    pub name: usize,
    pub device_count: usize,
    pub device_at: usize,
    pub find_function: usize,
}

pub struct Device {
    pub name: usize,
    pub description: usize,
    pub memory: usize,
    pub kind: usize,
    pub properties: usize,
    pub new_backend: usize,
    pub buffer_type: usize,
    pub wrap_memory: usize,
    pub supports_op: usize,
    pub supports_buffer_type: usize,
    pub registry: usize,
}

pub struct BufferType {
    pub name: usize,
    pub allocate: usize,
    pub alignment: usize,
    pub is_host: usize,
    pub device: usize,
}

pub struct Buffer {
    pub free: usize,
    pub init_tensor: usize,
    pub clear: usize,
    pub reset: usize,
    pub buffer_type: usize,
}

pub struct Backend {
    pub guid: usize,
    pub name: usize,
    pub free: usize,
    pub compute: usize,
    pub device: usize,
}

static LAYOUT: OnceLock<Layout> = OnceLock::new();

/// Only after [`probe`] has succeeded.
pub fn layout() -> &'static Layout {
    LAYOUT.get().expect("ggml has been probed")
}

thread_local! {
    /// The position of the decoy's function that was called first.
    static CALLED: Cell<Option<usize>> = const { Cell::new(None) };
}

/// It stands for any function: it ignores its arguments, and gives null, false or success.
extern "C" fn note_call<const POSITION: usize>() -> usize {
    CALLED.set(CALLED.get().or(Some(POSITION)));
    0
}

fn decoy() -> Object {
    macro_rules! stubs {
        ($($position:literal)*) => { [$(word!(note_call::<$position>)),*] };
    }
    Object(stubs!(
        0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23
        24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47
    ))
}

/// The position of the entry that ggml's function calls, or else of the one that it returns.
macro_rules! position {
    (calls $function:ident($($argument:expr),*)) => {{
        CALLED.set(None);
        (ggml().$function)($($argument),*);
        CALLED.get().context(concat!("ggml_", stringify!($function), " called no entry"))?
    }};
    (returns $function:ident($object:expr)) => {{
        let word = (ggml().$function)($object) as usize;
        let position = decoy().0.iter().position(|&stub| stub == word);
        position.context(concat!("ggml_", stringify!($function), " returned no entry"))?
    }};
}

/// Finds the layouts, and tells `announce` each step. A ggml that breaks our assumptions may crash in it.
pub fn probe(announce: &dyn Fn(&str)) -> Result<()> {
    if LAYOUT.get().is_some() {
        return Ok(());
    }
    announce("reading the version of its interface for backends");
    // SAFETY: a registry starts with that number.
    let api_version = unsafe { Cpu::registry()?.cast::<c_int>().read() };
    ensure!(
        (2..1000).contains(&api_version),
        "it is {api_version}, expected 2 or more, as from September 2025"
    );
    announce("checking the layout of its tensors");
    tensor::check_layout()?;

    let mut decoy = decoy();
    let object: Handle = (&raw mut decoy).cast();
    // Room for whatever a function fills in, or looks at.
    let mut room = [0usize; 128];
    let room: Handle = room.as_mut_ptr().cast();
    // SAFETY: each of these passes its arguments on to one entry, or returns one, and does no more with the struct.
    let layout = unsafe {
        announce("probing a registry");
        let registry = Registry {
            name: position!(calls backend_reg_name(object)),
            device_count: position!(calls backend_reg_dev_count(object)),
            device_at: position!(calls backend_reg_dev_get(object, 0)),
            find_function: position!(calls backend_reg_get_proc_address(object, c"".as_ptr())),
        };
        announce("probing a device");
        let device = Device {
            name: position!(calls backend_dev_name(object)),
            description: position!(calls backend_dev_description(object)),
            memory: position!(calls backend_dev_memory(object, room.cast(), room.cast())),
            kind: position!(calls backend_dev_type(object)),
            properties: position!(calls backend_dev_get_props(object, room)),
            new_backend: position!(calls backend_dev_init(object, null())),
            buffer_type: position!(calls backend_dev_buffer_type(object)),
            wrap_memory: position!(calls backend_dev_buffer_from_host_ptr(object, room, 0, 0)),
            supports_op: position!(calls backend_dev_supports_op(object, room.cast())),
            supports_buffer_type: position!(calls backend_dev_supports_buft(object, room)),
            registry: position!(returns backend_dev_backend_reg(object)),
        };
        announce("probing a buffer type");
        let buffer_type = BufferType {
            name: position!(calls backend_buft_name(object)),
            allocate: position!(calls backend_buft_alloc_buffer(object, 1)),
            alignment: position!(calls backend_buft_get_alignment(object)),
            is_host: position!(calls backend_buft_is_host(object)),
            device: position!(returns backend_buft_get_device(object)),
        };
        announce("probing a buffer");
        let label = position!(returns backend_buffer_get_type(object));
        // ggml deletes a buffer that it frees, so this one is real, with a decoy's table. Its memory is not touched.
        let real = (ggml().backend_cpu_buffer_from_ptr)(std::ptr::without_provenance_mut(4096), 4096);
        real.cast::<usize>().copy_from(object.cast(), label);
        let buffer = Buffer {
            init_tensor: position!(calls backend_buffer_init_tensor(real, room.cast())),
            clear: position!(calls backend_buffer_clear(real, 0)),
            reset: position!(calls backend_buffer_reset(real)),
            free: position!(calls backend_buffer_free(real)),
            buffer_type: label,
        };
        announce("probing a backend");
        let backend = Backend {
            guid: position!(returns backend_guid(object)),
            name: position!(calls backend_name(object)),
            free: position!(calls backend_free(object)),
            compute: position!(calls backend_graph_compute_async(object, null_mut())),
            device: position!(returns backend_get_device(object)),
        };
        Layout { api_version: api_version as usize, registry, device, buffer_type, buffer, backend }
    };
    LAYOUT.get_or_init(|| layout);
    Ok(())
}
