//! Links the plug-in so that its own uses of its functions stay within it. A static llama.cpp may export the same names.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
