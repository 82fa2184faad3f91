//! Packing the blocks of a GGUF file, and reading a channel of any block format back.

use opwright_core::{Context, Draw, Result, Split, Tensor, Token, View, ViewMut};
use opwright_simd::{Span, SpanMut, Vector, dispatch};

use super::packing::write_panels;
use crate::blocks::formats::BlockFormat;
use crate::blocks::{BLOCK, BLOCKS, Blocks, Offsets, SUPERBLOCK};
use crate::format::PANEL;
use crate::micro::blocks::{Expanded, Scales, Superblock};
use crate::micro::chunks;
use crate::shape::WeightShape;

// For the operator `pack_blocks` and its tests.
#[doc(hidden)]
impl BlockFormat {
    /// Packs `blocks`, whose rows must be dense. `split` is over all the panels.
    pub fn pack(self, blocks: &View, context: &Context, split: Split, out: &mut ViewMut) -> Result<()> {
        let shape = WeightShape::of_blocks("blocks", blocks, self)?;
        let coding = self.blocks();
        let bytes_before = |block: usize| block * BLOCK / self.block_values() * self.block_bytes();
        write_panels(&shape, context, split, out, |group, columns, to| {
            for own in chunks(0..shape.inner / BLOCK, BLOCKS) {
                let superblock = to.slice(coding.panel_bytes(own.start)..coding.panel_bytes(own.end));
                // Padding, and channels past N.
                superblock.clear();
                for (channel, column) in columns.clone().enumerate() {
                    let row = blocks.row::<u8>(group * shape.columns + column);
                    self.write_channel(
                        row.slice(bytes_before(own.start)..bytes_before(own.end)),
                        channel,
                        superblock,
                    );
                }
            }
        })
    }

    /// Blocks of random bits for a weight `[N, K]` or `[E, N, K]`. The greatest magnitude in each is from 1/16 to 1.
    pub fn random_blocks(self, draw: &mut Draw, shape: &[usize]) -> Tensor {
        /// Drawing is slow, so the tensor is made of this many different blocks.
        const POOL: usize = 31;
        let (inner, leading) = shape.split_last().expect("a weight has axes");
        assert!(inner.is_multiple_of(self.block_values()));
        let count = leading.iter().product::<usize>() * (inner / self.block_values());
        let pool: Vec<_> = (0..POOL.min(count)).map(|_| self.random_block(draw)).collect();
        let bytes: Vec<u8> =
            (0..count).map(|_| &pool[draw.below(pool.len())][..]).collect::<Vec<_>>().concat();
        let shape = [leading, &[inner / self.block_values() * self.block_bytes()]].concat();
        Tensor::from_slice(&bytes, &shape).expect("the shape is that of the bytes")
    }

    /// Draws until the scales suit, wherever the format keeps them.
    fn random_block(self, draw: &mut Draw) -> Vec<u8> {
        let coding = self.blocks();
        let mut panel = vec![0; coding.panel_bytes(self.block_values() / BLOCK)];
        loop {
            let block: Vec<u8> = (0..self.block_bytes()).map(|_| draw.below(256) as u8).collect();
            self.write_channel(Span::from(&block[..]), 0, SpanMut::from(&mut panel[..]));
            let mut suits = false;
            coding.read_channel(
                Token::best(),
                Span::from(&panel[..]),
                0,
                self.block_values(),
                |_, values| {
                    suits = values.iter().all(|value| value.abs() <= 1.0)
                        && values.iter().any(|value| value.abs() >= 0.0625);
                },
            );
            if suits {
                return block;
            }
        }
    }
}

impl Blocks {
    /// Calls `visit` with the place of each superblock's first value, and the `inner` values of one channel in turn.
    pub(super) fn read_channel(
        &self,
        token: Token,
        panel: Span<u8>,
        channel: usize,
        inner: usize,
        mut visit: impl FnMut(usize, &[f32]),
    ) {
        let (scheme, kernels) = (self.scheme(), (self.definition.kernels)(token));
        let bias = scheme.bias();
        let mut scales: Scales = bytemuck::Zeroable::zeroed();
        let mut codes: Expanded = [[0.0; PANEL]; SUPERBLOCK / 4];
        let mut values = [0.0; SUPERBLOCK];
        for ks in chunks(0..inner, SUPERBLOCK) {
            let bytes = panel.slice(self.panel_bytes(ks.start / BLOCK)..panel.len());
            let superblock = Superblock { coding: self, bytes, blocks: ks.len().div_ceil(BLOCK) };
            kernels.load_scales(&superblock, &mut scales);
            kernels.expand(&superblock, &mut codes);

            let groups = values.chunks_mut(scheme.group).zip(codes.chunks(scheme.group / 4));
            for (group, (values, lines)) in groups.take(ks.len().div_ceil(scheme.group)).enumerate() {
                let (scale, offset) = dispatch!(token, |simd| {
                    let (scales, offsets) = scales.of_group(simd, scheme.scaling, group);
                    (scales.to_array()[channel], offsets.to_array()[channel])
                });
                let shifted = self.shifted_zero_point(panel, ks.start + group * scheme.group, channel);
                let (shift, offset) = shifted.unwrap_or((0.0, offset));
                for (values, line) in values.as_chunks_mut::<4>().0.iter_mut().zip(lines) {
                    let levels = line[channel].to_le_bytes().map(|byte| (i32::from(byte) - bias) as f32);
                    *values = match scheme.offsets {
                        Offsets::None => levels.map(|level| scale * level),
                        Offsets::Minimum => levels.map(|level| scale * level + offset),
                        Offsets::ZeroPoint => levels.map(|level| scale * (level + shift - offset)),
                    };
                }
            }
            visit(ks.start, &values[..ks.len()]);
        }
    }
}
