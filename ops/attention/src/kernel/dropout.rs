//! Which probabilities dropout zeroes. They follow from a seed and their place alone, so no mask is stored, and the
//! backward pass finds the same ones in any tiles and on any threads.

/// The keys that one number of the generator decides, with 16 bits each.
const KEYS_PER_NUMBER: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    seed: u64,
    /// A key is dropped if its 16 bits are below this.
    threshold: u32,
}

impl Pattern {
    pub(crate) fn new(probability: f64, seed: i64) -> Self {
        Self { seed: split_mix(seed as u64, 0), threshold: (probability * 65_536.0).round() as u32 }
    }

    /// What the remaining probabilities are divided by: their expected share, unless none remain.
    pub(crate) fn kept(self) -> f32 {
        match 65_536 - self.threshold {
            0 => 1.0,
            kept => kept as f32 / 65_536.0,
        }
    }

    /// For one row of `q`, a bit for each of the 64 keys from `64 * word` on, which is set if that key is dropped.
    #[inline]
    pub(crate) fn dropped(self, row: usize, word: usize) -> u64 {
        let stream = split_mix(self.seed, row);
        let mut bits = 0;
        for index in 0..64 / KEYS_PER_NUMBER {
            let number = split_mix(stream, word * (64 / KEYS_PER_NUMBER) + index);
            for key in 0..KEYS_PER_NUMBER {
                let is_dropped = u32::from((number >> (16 * key)) as u16) < self.threshold;
                bits |= u64::from(is_dropped) << (index * KEYS_PER_NUMBER + key);
            }
        }
        bits
    }
}

/// The number at `index` of SplitMix64 (Steele, Lea and Flood, 2014).
#[inline]
fn split_mix(seed: u64, index: usize) -> u64 {
    let mut bits = seed.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
