use opwright_core::{Accepts, DType, Draw, Layout, Output, Result, Tensor, operator};
use opwright_gemm::{BlockFormat, WeightShape, format};

use crate::{kernel, tiling};

operator! {
    /// Packs a quantised tensor of a GGUF file, without loss.
    ///
    /// Every matrix operator takes the result in place of a weight, as it does that of `pack`, and `unpack` gives
    /// the very values that the blocks stand for. Its products are of integers. Each row of the input, of any
    /// floating type, is rounded to 127 steps either side of zero: in blocks of 256 values where the format has such
    /// blocks, and otherwise of 32. A row's result has the same bits in any batch. A row that is not finite gives NaN.
    pub fn pack_blocks -> PackBlocks, PACK_BLOCKS;
    formula: "unpack(pack_blocks(blocks, format)) = dequantise(blocks, format)",
    needs: ["unpack"],
    required {
        /// `[N, bytes]`, or `[E, N, bytes]` for groups or experts, as the file stores them. A row is whole blocks.
        blocks: tensor(Accepts::dtypes(&[DType::U8])),
        /// The tensor's type in the file. For an NVFP4 tensor that has a scale of its own, put that after each
        /// block, as a little-endian f32, and pass `nvfp4f32`.
        format: value(BlockFormat),
    }
    optional {}
    outputs {
        /// The packed weight, which must be dense.
        packed: Output::new("", "").dense(),
    }
    infer: infer,
    tiling: tiling::pack_blocks,
    cpu: kernel::cpu::pack_blocks,
    reference: kernel::packed_reference::pack_blocks,
    samples: samples,
}

fn infer(PackBlocks { blocks, format }: &PackBlocks<Layout>) -> Result<[Layout; 1]> {
    Ok([format::encode(&WeightShape::of_blocks("blocks", blocks, *format)?)?])
}

fn samples(draw: &mut Draw) -> Vec<PackBlocks<Tensor>> {
    // The leading axes, around a panel, and the blocks in a row, around a superblock.
    let shapes: [(&[usize], usize); 6] =
        [(&[17], 1), (&[0], 2), (&[3], 0), (&[2, 16], 3), (&[0, 2], 1), (&[1], 9)];
    let case = |(&format, (leading, blocks)): (&BlockFormat, (&[usize], usize))| {
        let shape = [leading, &[blocks * format.block_bytes()]].concat();
        PackBlocks::new(draw.integers(DType::U8, &shape, 0..256), format)
    };
    BlockFormat::ALL.iter().zip(shapes.into_iter().cycle()).map(case).collect()
}
