//! The reference vectors in tests/vectors, for unit tests.

use serde::de::DeserializeOwned;
use serde_json::Value;
use sha2::{Digest, Sha256};

pub fn load(name: &str) -> Value {
    let path = format!("{}/tests/vectors/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn get<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

pub fn each(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().unwrap().iter()
}

pub fn sha256(bytes: impl IntoIterator<Item = u8>) -> String {
    Sha256::digest(bytes.into_iter().collect::<Vec<_>>()).iter().map(|byte| format!("{byte:02x}")).collect()
}
