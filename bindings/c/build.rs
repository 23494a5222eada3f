fn main() {
    // The ABI only grows, so this number stays.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libunderstage.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
