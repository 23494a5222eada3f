//! How often real routing misses. `tools/fit_reuse.py` fitted the curve to traces of Kimi Linear 48B, Qwen3 30B and
//! Granite 3.1 1B.

/// The share that misses when memory holds just one token's experts.
const FIRST: f64 = 0.43;
const POWER: f64 = 2.19;

/// The share of a token's experts that must be read, if a share `held` of all is in memory and a token takes `routed`.
pub fn missed_share(held: f64, routed: f64) -> f64 {
    if held >= 1.0 {
        0.0
    } else if held < routed {
        1.0 - (1.0 - FIRST) * held / routed
    } else {
        FIRST * ((1.0 - held) / (1.0 - routed)).powf(POWER)
    }
}
