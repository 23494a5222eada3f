#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    understage_fuzz::readers::disk_cache(bytes);
});
