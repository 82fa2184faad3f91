//! A random order of the integers below a bound, which takes no memory however many they are.

use opwright::Draw;

pub struct Shuffle {
    bound: u64,
    /// The bits of the largest integer.
    bits: u32,
    keys: [u64; 4],
    rotation: u64,
}

impl Shuffle {
    /// `bound` must not be zero.
    pub fn new(bound: usize, draw: &mut Draw) -> Self {
        Self {
            bound: bound as u64,
            bits: (bound | 1).ilog2() + 1,
            keys: std::array::from_fn(|_| draw.below(usize::MAX) as u64),
            rotation: draw.below(bound) as u64,
        }
    }

    /// The integer at a position below the bound.
    pub fn at(&self, position: usize) -> u64 {
        // Cycle walking: `mix` permutes a power of two, so repeating it comes back below the bound.
        let mut value = self.mix(position as u64);
        while value >= self.bound {
            value = self.mix(value);
        }
        // The rotation makes every integer equally likely at every position.
        value.checked_sub(self.rotation).unwrap_or_else(|| value + (self.bound - self.rotation))
    }

    /// Each step can be undone, so this is a permutation of the integers of that many bits.
    fn mix(&self, value: u64) -> u64 {
        self.keys.iter().fold(value, |value, &key| {
            let product = value.wrapping_add(key >> 32).wrapping_mul(key | 1) & u64::MAX >> (64 - self.bits);
            product ^ product >> self.bits.div_ceil(2)
        })
    }
}
