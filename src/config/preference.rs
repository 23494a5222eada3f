//! The strengths of `prefer_resident`.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::Config;
use crate::error::{Result, error};

const NAMED: [(&str, f32); 2] = [("light", 0.019), ("strong", 0.045)];
/// The most that has been measured. Far beyond it, a model's text stays fluent while its answers go wrong.
const MAX: f32 = 0.1;

pub(super) fn parse(text: &str) -> Result<f32> {
    let named = NAMED.into_iter().find(|&(name, _)| name == text).map(|(_, strength)| strength);
    named.or_else(|| text.parse().ok()).filter(|strength| (0.0..=MAX).contains(strength)).ok_or_else(|| {
        error!(Config, "prefer_resident is `{text:.80}`, expected light, strong, or a number from 0 to {MAX}")
    })
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f32, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(name) => name,
        toml::Value::Float(number) => number.to_string(),
        toml::Value::Integer(number) => number.to_string(),
        other => other.type_str().into(),
    };
    parse(&text).map_err(D::Error::custom)
}

impl Config {
    /// What an adapter says at its start if `prefer_resident` is on. It is no part of the API.
    #[doc(hidden)]
    pub fn preference_notice(&self) -> Option<String> {
        let strength = self.prefer_resident;
        let name = NAMED.into_iter().find(|&(_, named)| named == strength).map(|(name, _)| name.into());
        (strength > 0.0).then(|| {
            format!(
                "prefer_resident is on ({}), so generation may use other experts than the model chose",
                name.unwrap_or_else(|| strength.to_string())
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_a_name_or_a_number_in_the_range() {
        let read = |value| Config::from_toml(&format!("prefer_resident = {value}"));
        for (value, strength) in [("'light'", NAMED[0].1), ("0", 0.0), ("0.1", MAX)] {
            assert_eq!(read(value).unwrap().prefer_resident, strength);
        }
        for value in ["'medium'", "0.11", "-0.01", "nan", "true"] {
            assert!(read(value).unwrap_err().to_string().contains("expected light, strong"), "{value}");
        }
    }
}
