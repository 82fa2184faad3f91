//! Where the bits of a block's codes lie.
//!
//! A *step* is four values of k: a 32-bit word for each channel, with a code in each byte, as a dot product takes
//! them. The eight steps of a block fill as many lines as a code has bits, and every byte is laid out alike. Each line
//! has as many whole codes as fit, from its lowest bits. The bits that are left over make up the other codes, each of
//! which comes as soon as it is complete. So most steps are decoded by a shift and a mask.

use opwright_simd::{IntSimd, LANES};

/// In a block.
pub(crate) const STEPS: usize = 8;

/// Some bits of a code: those of `mask`, which a line has `shift` places higher.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub(crate) line: usize,
    pub(crate) shift: u32,
    pub(crate) mask: u32,
}

/// The pieces of each step. Those that it does not need have no mask.
const fn layout(bits: usize) -> [[Piece; 3]; STEPS] {
    const fn piece(line: usize, from: usize, to: usize, width: usize) -> Piece {
        Piece { line, shift: (from - to) as u32, mask: (((1 << width) - 1) << to) * 0x0101_0101 }
    }
    let none = piece(0, 0, 0, 0);
    let (mut steps, mut step) = ([[none; 3]; STEPS], 0);
    // The code that is being made from what is left over.
    let (mut open, mut pieces, mut filled) = ([none; 3], 0, 0);
    let mut line = 0;
    while line < bits {
        let mut at = 0;
        while at + bits <= 8 {
            steps[step][0] = piece(line, at, 0, bits);
            (step, at) = (step + 1, at + bits);
        }
        while at < 8 {
            let width = if 8 - at < bits - filled { 8 - at } else { bits - filled };
            open[pieces] = piece(line, at, filled, width);
            (pieces, filled, at) = (pieces + 1, filled + width, at + width);
            if filled == bits {
                steps[step] = open;
                step += 1;
                (open, pieces, filled) = ([none; 3], 0, 0);
            }
        }
        line += 1;
    }
    steps
}

/// One step of a block whose lines `line` loads. `step` should be a constant.
#[inline(always)]
pub(crate) fn decode<S: IntSimd, const BITS: usize>(
    simd: S,
    step: usize,
    line: impl Fn(usize) -> S::Ints,
) -> S::Ints {
    let [first, second, third] = const { &layout(BITS) }[step];
    let mut codes = take(simd, first, &line);
    if second.mask != 0 {
        codes = codes | take(simd, second, &line);
    }
    if third.mask != 0 {
        codes = codes | take(simd, third, &line);
    }
    codes
}

#[inline(always)]
fn take<S: IntSimd>(simd: S, piece: Piece, line: &impl Fn(usize) -> S::Ints) -> S::Ints {
    (line(piece.line) >> piece.shift) & simd.splat_int(piece.mask as i32)
}

/// By the bits in a code.
pub(crate) const LAYOUTS: [[[Piece; 3]; STEPS]; 9] = {
    let mut layouts = [layout(8); 9];
    let mut bits = 2;
    while bits <= 6 {
        layouts[bits] = layout(bits);
        bits += 1;
    }
    layouts
};

/// As [`encode`], for one step of every channel. `lines` start as zeros.
#[inline(always)]
pub(crate) fn encode_step(bits: usize, step: usize, codes: &[u32; LANES], lines: &mut [[u32; LANES]; STEPS]) {
    for piece in LAYOUTS[bits][step].iter().filter(|piece| piece.mask != 0) {
        for (word, codes) in lines[piece.line].iter_mut().zip(codes) {
            *word |= (codes & piece.mask) << piece.shift;
        }
    }
}

/// One channel's word in each line of a block. The first `bits` lines are in use, and each code must fit.
#[inline(always)]
pub(crate) fn encode(bits: usize, codes: &[u8; 4 * STEPS]) -> [u32; STEPS] {
    let mut lines = [0; STEPS];
    for (pieces, &codes) in LAYOUTS[bits].iter().zip(codes.as_chunks().0) {
        for piece in pieces {
            lines[piece.line] |= (u32::from_le_bytes(codes) & piece.mask) << piece.shift;
        }
    }
    lines
}
