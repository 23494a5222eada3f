//! Finds the functions of the program that we have been loaded into, and diverts calls that the dynamic linker does not.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_int, c_void};
use std::fs::File;
use std::io;
use std::path::Path;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Mutex;

use object::read::elf::ElfFile64;
use object::{NativeEndian, Object, ObjectSection, ObjectSymbol};
use rustix::mm::{MprotectFlags, mprotect};
use rustix::param::page_size;

use super::mapped_files::OwnMapping;
use crate::lock::lock;

/// A shared library that is loaded, with those that it needs. It stays loaded from now on.
#[derive(Debug)]
pub struct Library(usize);

impl Library {
    /// The first that has this function, other than the one that this code is in. Its symbols may be private.
    pub fn with_function(name: &str) -> Option<Self> {
        unsafe extern "C" fn list(object: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
            // SAFETY: the C library passes an object with a name, and our own vector.
            unsafe { (*names.cast::<Vec<CString>>()).push(CStr::from_ptr((*object).dlpi_name).into()) };
            0
        }
        let mut names: Vec<CString> = Vec::new();
        // SAFETY: the vector outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(list), (&raw mut names).cast()) };
        let own = object_at(list as *const () as usize);
        names.iter().filter(|path| !path.is_empty()).find_map(|path| {
            // SAFETY: this loads nothing, so it runs no code.
            let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            let library = Self(handle.expose_provenance());
            if handle.is_null() {
                return None;
            }
            if library.function(name).is_some_and(|address| object_at(address) != own) {
                return Some(library);
            }
            // SAFETY: whoever loaded it still has it open.
            unsafe { libc::dlclose(handle) };
            None
        })
    }

    /// The address of a function.
    pub fn function(&self, name: &str) -> Option<usize> {
        let name = CString::new(name).ok()?;
        // SAFETY: the handle is open, and the name is a C string.
        let address = unsafe { libc::dlsym(with_exposed_provenance_mut(self.0), name.as_ptr()) };
        (!address.is_null()).then(|| address.expose_provenance())
    }
}

/// Where the library or executable that has this address starts.
fn object_at(address: usize) -> usize {
    // SAFETY: all zeros is a valid `Dl_info`, and the address is only compared.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(with_exposed_provenance_mut(address), &raw mut info);
        info.dli_fbase.addr()
    }
}

/// A program's file.
#[derive(Debug)]
pub struct Executable(OwnMapping);

impl Executable {
    /// This process's.
    pub fn own() -> Option<Self> {
        Self::open(Path::new("/proc/self/exe"))
    }

    /// `None` if it cannot be read.
    pub fn open(path: &Path) -> Option<Self> {
        OwnMapping::of(&File::open(path).ok()?).ok().map(Self)
    }

    fn parse(&self) -> Option<ElfFile64<'_, NativeEndian>> {
        // SAFETY: the kernel refuses writes to a program that is running, and others are about to be run.
        ElfFile64::parse(unsafe { self.0.bytes() }).ok()
    }

    /// The addresses of the functions whose names pass `is_wanted`, exported or not. It must be this process's.
    pub fn functions(&self, is_wanted: impl Fn(&str) -> bool) -> HashMap<String, usize> {
        let Some(file) = self.parse() else { return HashMap::new() };
        // SAFETY: this only reads what the kernel gave the process.
        let shift = unsafe { libc::getauxval(libc::AT_ENTRY) }.wrapping_sub(file.entry());
        let defined = file.symbols().chain(file.dynamic_symbols()).filter(ObjectSymbol::is_definition);
        defined
            .filter_map(|symbol| {
                let name = symbol.name().ok().filter(|name| is_wanted(name))?;
                Some((name.to_owned(), symbol.address().wrapping_add(shift) as usize))
            })
            .collect()
    }

    /// Whether `text` is one of its constant C strings. Those survive stripping.
    pub fn has_string(&self, text: &CStr) -> bool {
        let constants = self.parse().and_then(|file| file.section_by_name(".rodata")?.data().ok());
        constants.is_some_and(|constants| memchr::memmem::find(constants, text.to_bytes_with_nul()).is_some())
    }

    /// Whether it runs without the dynamic linker, which therefore cannot preload anything.
    pub fn is_fully_static(&self) -> bool {
        self.parse().is_some_and(|file| {
            file.section_by_name(".text").is_some() && file.section_by_name(".interp").is_none()
        })
    }
}

/// The first bytes of a function.
type Entry = [u8; 16];

/// A jump to another function, written over the start of one.
#[derive(Debug)]
pub struct Detour {
    address: usize,
    original: Entry,
    jump: Entry,
    is_lifted: Mutex<()>,
}

impl Detour {
    /// # Safety
    /// Both are functions with the same signature. The first has at least 16 bytes, and no thread is running it.
    pub unsafe fn new(address: usize, target: usize) -> io::Result<Self> {
        // A load of the address that follows, and a jump there.
        let instructions: [u8; 8] = if cfg!(target_arch = "x86_64") {
            [0xff, 0x25, 2, 0, 0, 0, 0xcc, 0xcc]
        } else {
            [0x50, 0, 0, 0x58, 0, 0x02, 0x1f, 0xd6]
        };
        let jump =
            [instructions, target.to_ne_bytes()].as_flattened().try_into().expect("those are 16 bytes");
        // SAFETY: the caller's promise.
        let original = unsafe { with_exposed_provenance_mut::<Entry>(address).read() };
        let detour = Self { address, original, jump, is_lifted: Mutex::new(()) };
        detour.write(&detour.jump)?;
        Ok(detour)
    }

    /// The function is its old self during `call`, for every thread.
    pub fn lifted<T>(&self, call: impl FnOnce() -> T) -> io::Result<T> {
        let _lifted = lock(&self.is_lifted);
        self.write(&self.original)?;
        let result = call();
        // The same write has just succeeded.
        let _ = self.write(&self.jump);
        Ok(result)
    }

    fn write(&self, entry: &Entry) -> io::Result<()> {
        let first_page = self.address - self.address % page_size();
        let (pages, len) = (with_exposed_provenance_mut(first_page), self.address + entry.len() - first_page);
        let usual = MprotectFlags::READ | MprotectFlags::EXEC;
        // SAFETY: the pages stay executable for the other functions on them, and `new`'s caller vouched for this one.
        unsafe {
            mprotect(pages, len, usual | MprotectFlags::WRITE)?;
            let start = with_exposed_provenance_mut::<Entry>(self.address);
            start.write(*entry);
            #[cfg(target_arch = "aarch64")]
            {
                unsafe extern "C" {
                    fn __clear_cache(start: *mut Entry, end: *mut Entry);
                }
                __clear_cache(start, start.add(1));
            }
            mprotect(pages, len, usual)?;
        }
        Ok(())
    }
}
