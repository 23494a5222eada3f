//! Copies that go straight to memory, and fetches ahead from it.

/// Starts to bring `bytes` into the processor's cache. Scattered reads then wait for memory together, and not one
/// after another. Only on x86-64 does it do anything.
#[inline(always)]
pub(crate) fn prefetch(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

        const LINE_BYTES: usize = 64;
        let addresses = bytes.as_ptr_range();
        let mut line = addresses.start.map_addr(|address| address - address % LINE_BYTES);
        while line < addresses.end {
            // SAFETY: every x86-64 processor has this instruction. It changes no memory, and never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) };
            line = line.wrapping_add(LINE_BYTES);
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = bytes;
}

/// Copies more bytes than the processor's caches would keep. Unlike `copy_from_slice`, it does not first
/// read each line that it overwrites.
#[cfg(target_arch = "x86_64")]
pub(crate) fn copy_past_cache(from: &[u8], to: &mut [u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    assert_eq!(from.len(), to.len(), "a copy fills its destination");
    // SAFETY: any bytes are a valid vector.
    let (head, vectors, tail) = unsafe { to.align_to_mut::<__m128i>() };
    head.copy_from_slice(&from[..head.len()]);
    tail.copy_from_slice(&from[from.len() - tail.len()..]);
    // SAFETY: each load is of a whole chunk and each store is aligned. The fence comes before any other
    // access to what was stored.
    unsafe {
        for (to, from) in vectors.iter_mut().zip(from[head.len()..].as_chunks::<16>().0) {
            _mm_stream_si128(to, _mm_loadu_si128(from.as_ptr().cast()));
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn copy_past_cache(from: &[u8], to: &mut [u8]) {
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_length_at_any_alignment_is_copied_and_no_more() {
        let from: Vec<u8> = (1..=100).collect();
        for (start, len) in (0..17).flat_map(|start| (0..70).map(move |len| (start, len))) {
            let mut to = [0; 100];
            super::copy_past_cache(&from[3..][..len], &mut to[start..][..len]);
            assert_eq!(to[..], [&vec![0; start], &from[3..][..len], &vec![0; 100 - start - len]].concat());
        }
    }
}
