//! The arithmetic of the report.

use serde_json::Value;

/// The value as a number, or NaN if it is not one. JSON shows NaN as null.
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Merges JSON values of one shape: a copy of the first, with each number replaced by its median over all.
pub fn medians(values: &[&Value]) -> Value {
    let at = |pick: &dyn Fn(&Value) -> &Value| {
        medians(&values.iter().map(|&value| pick(value)).collect::<Vec<_>>())
    };
    match values[0] {
        Value::Object(fields) => fields.keys().map(|key| (key.clone(), at(&|value| &value[key]))).collect(),
        Value::Array(elements) => (0..elements.len()).map(|index| at(&|value| &value[index])).collect(),
        Value::Number(first) => {
            let mut sorted: Vec<f64> = values.iter().map(|value| number(value)).collect();
            sorted.sort_by(f64::total_cmp);
            let lower = sorted[(sorted.len() - 1) / 2];
            let upper = sorted[sorted.len() / 2];
            // A count must stay whole, so it takes the lower of the two middle values.
            if first.is_u64() { (lower as u64).into() } else { lower.midpoint(upper).into() }
        }
        other => other.clone(),
    }
}

/// A checksum that changes with any one word. It mixes four words at a time, to keep the pause between two
/// requests short.
pub fn checksum(bytes: &[u8]) -> u64 {
    let mix = |sum: u64, word: u64| (sum ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(29);
    let (blocks, rest) = bytes.as_chunks::<32>();
    let mut lanes = [1; 4];
    for block in blocks {
        for (lane, word) in lanes.iter_mut().zip(block.as_chunks().0) {
            *lane = mix(*lane, u64::from_le_bytes(*word));
        }
    }
    lanes.into_iter().chain(rest.iter().map(|&byte| byte.into())).fold(0, mix)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_figure_gets_its_own_median() {
        let round =
            |reads: u64, rate: f64| json!({ "text": "code", "sides": [{ "reads": reads, "rate": rate }] });
        let rounds = [round(9, 1.0), round(1, 2.0), round(5, 8.0), round(7, 4.0)];
        assert_eq!(medians(&rounds[..3].iter().collect::<Vec<_>>()), round(5, 2.0));
        assert_eq!(medians(&rounds.each_ref()), round(5, 3.0));
    }

    #[test]
    fn a_checksum_sees_every_byte_and_their_order() {
        let bytes: Vec<u8> = (0..100).collect();
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            let mut swapped = bytes.clone();
            changed[at] ^= 0x80;
            swapped.swap(at, (at + 32) % 100);
            assert!(checksum(&changed) != checksum(&bytes) && checksum(&swapped) != checksum(&bytes), "{at}");
        }
    }
}
