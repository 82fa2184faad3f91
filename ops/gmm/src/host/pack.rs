use opwright_core::{Accepts, DType, Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, operator};
use opwright_gemm::{Affine, Quant, Quantisation, format};

use crate::{kernel, tiling};

operator! {
    /// Rearranges a weight into the order in which the matrix kernels read it, and can quantise it.
    ///
    /// Every matrix operator takes the result in place of the weight. It is an ordinary byte tensor
    /// with a versioned header, the same on every processor, so it can be saved and loaded
    /// elsewhere. Keep its shape: it starts with the weight's E and N, and the rest encodes K and
    /// the type.
    ///
    /// A quantised weight multiplies rows of any floating type. `int8` rounds each output channel
    /// to 127 steps either side of zero. `int4` searches for the scale and the offset of each group
    /// that give the least squared error. `fp8` scales each channel's greatest magnitude to 448, and
    /// rounds to E4M3. With these three, a dequantised element may be rounded to the rows' dtype, and
    /// codes and offsets may be summed apart.
    ///
    /// The other modes also round the input to 127 steps either side of zero, and multiply integers.
    /// `w8a8` is `int8` with one scale for each row of the input; K must not exceed 131072. With a
    /// `group_size`, it has a scale for each group and no offsets, and the input a scale for each 32
    /// values. `w4a8` has the values of `int4`, and such an input. With all of these, a row's result
    /// on the CPU has the same bits in any batch. So it has with `fp8`, except for bf16 rows on a matrix unit.
    /// A channel, a group or a row that is not finite gives NaN.
    ///
    /// Except with `fp8`, a channel or a group that already lies on a grid `scale * (code - offset)`
    /// keeps it, whichever codes it uses, as after quantisation-aware training. If its values were
    /// rounded to a 16-bit type that tells its levels apart, those of `unpack` round to them again. The
    /// scale and the offset are kept in f32 for 8 bits and in bf16 for 4; pass `scales` for a grid that
    /// needs more.
    ///
    /// With `scales`, the weight is quantised already, as in a checkpoint of AWQ, GPTQ,
    /// compressed-tensors or FP8, and `unpack` gives exactly what f32 arithmetic does. `w4a8` and grouped
    /// `w8a8` keep scales and offsets in 16 bits each if the scales come so, and the offsets are
    /// absent, are bytes, or have the scales' type and go with i8 codes. A K that is no multiple of 32
    /// takes more room, since its groups' scales are stored for every 32 values. An `fp8` code for NaN
    /// may make all of its group NaN.
    pub fn pack -> Pack, PACK;
    formula: "unpack(pack(weight)) = weight\nunpack(pack(codes, quant, scales=s, offsets=z)) = s * (codes - z)",
    required {
        /// `[N, K]`, or `[E, N, K]` for groups or experts. With `scales`, it holds codes, one in each
        /// element: i8 (-8 to 7 for 4 bits) or u8 (0 to 15). Those of `fp8` are its bits, as u8.
        weight: tensor(Accepts::dtypes(&[DType::F32, DType::F16, DType::Bf16, DType::I8, DType::U8]).any_strides()),
    }
    optional {
        /// Without it, the elements are kept exactly.
        quant: value(Quant),
        /// How many values of k share a scale: 32 (the default for 4 bits), 64 or 128. With `scales`,
        /// unless for `int4`, it may be any multiple of 32, or at least K. The last group may be short.
        /// `int8` takes none.
        group_size: value(usize),
        /// For a weight that is quantised already: `[..., N, groups]`, or `[..., N]` for one in each
        /// channel (not for `int4`). `fp8` also takes a single one, or `[E]`. They are kept exactly.
        scales: tensor(FLOAT.any_strides()),
        /// The zero points that go with `scales`, of the same shape. Without them, each is 0.
        offsets: tensor(Accepts::dtypes(&[DType::F32, DType::F16, DType::Bf16, DType::I8, DType::U8, DType::I32]).any_strides()),
        /// For `w4a8` and grouped `w8a8` with `scales`: the group of each k, as GPTQ's `g_idx` has it.
        /// `[K]`, or `[E, K]` for each matrix. Every group but the last must have `group_size` members.
        group_indices: tensor(INDEX),
        /// How many consecutive channels share a scale, which is otherwise 1. `scales` then has
        /// `ceil(N / group_rows)` in place of N. Blocks of 128 by 128 have 128 here and in `group_size`.
        group_rows: value(usize),
    }
    outputs {
        /// The packed weight, which must be dense.
        packed: Output::new("", "").dense(),
    }
    infer: infer,
    tiling: tiling::pack,
    cpu: kernel::cpu::pack,
    reference: kernel::packed_reference::pack,
    samples: samples,
}

impl<T> Pack<T> {
    /// The same call, on other forms of its tensors.
    pub(crate) fn with_tensors<'a, U>(&'a self, convert: impl Fn(&'a T) -> U) -> Pack<U> {
        Pack {
            weight: convert(&self.weight),
            quant: self.quant,
            group_size: self.group_size,
            scales: self.scales.as_ref().map(&convert),
            offsets: self.offsets.as_ref().map(&convert),
            group_indices: self.group_indices.as_ref().map(&convert),
            group_rows: self.group_rows,
        }
    }
}

pub(crate) fn infer(args: &Pack<Layout>) -> Result<[Layout; 1]> {
    let options = args.options()?;
    Ok([format::encode(&options.weight.packed(options.quantisation.map(Quantisation::coding)))?])
}

fn samples(draw: &mut Draw) -> Vec<Pack<Tensor>> {
    let mut cases = version_1_samples(draw);
    cases.extend(version_2_samples(draw));
    cases
}

/// Around a panel's 16 columns, a step's values of k, a transposed square's 16 or 32, and a group.
const SAMPLE_SHAPES: [&[usize]; 10] = [
    &[0, 4],
    &[3, 0],
    &[0, 2, 2],
    &[1, 1],
    &[15, 31],
    &[16, 32],
    &[17, 33],
    &[48, 70],
    &[1, 16, 16],
    &[3, 35, 131],
];

/// The search of `int4` has no one right answer, so the matrix operators check it by way of `unpack`.
pub(super) fn version_1_samples(draw: &mut Draw) -> Vec<Pack<Tensor>> {
    let mut cases = Vec::new();
    for (index, shape) in SAMPLE_SHAPES.into_iter().enumerate() {
        let (channels, inner) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        let (bytes, group) = ([Quant::Int8, Quant::W8a8][index % 2], Affine::GROUPS[index % 3]);
        let (per_group, (dtype, low)) =
            ([channels, &[inner.div_ceil(group)]].concat(), [(DType::I8, -1), (DType::U8, 0)][index / 2 % 2]);
        let nibbles = Pack::new(draw.integers(dtype, shape, 8 * low..8 * low + 16))
            .quant(Quant::Int4)
            .group_size(group);
        let codes = Pack::new(draw.integers(dtype, shape, 128 * low..128 * low + 256)).quant(bytes);
        cases.extend([
            Pack::new(draw.floats(shape)),
            Pack::new(draw.floats(shape)).quant(bytes),
            nibbles.scales(draw.floats(&per_group)).offsets(draw.scaled(&per_group, 8.0)),
            codes.scales(draw.parameter(channels)),
        ]);
    }
    cases
}

/// With shapes around a block and a superblock too, and every kind of stored scale.
fn version_2_samples(draw: &mut Draw) -> Vec<Pack<Tensor>> {
    let shapes: [(&[usize], usize); 8] = [
        (&[0, 32], 32),
        (&[3, 0], 64),
        (&[17, 33], 32),
        (&[16, 64], 64),
        (&[2, 3, 288], 96),
        (&[2, 17, 160], 128),
        (&[5, 96], 100),
        (&[2, 1, 131], 64),
    ];
    let mut cases = Vec::new();
    for (index, (shape, group)) in shapes.into_iter().enumerate() {
        let (&inner, channels) = shape.split_last().expect("a weight has axes");
        let per_group = [channels, &[inner.div_ceil(group)]].concat();
        let (quant, levels) = [(Quant::W4a8, 16), (Quant::W8a8, 256)][index % 2];
        let mut codes = |dtype, low| {
            Pack::new(draw.integers(dtype, shape, low..low + levels))
                .quant(quant)
                .group_size(group)
                .scales(draw.parameter(&per_group))
        };
        let [symmetric, signed] = [(); 2].map(|()| codes(DType::I8, -levels / 2));
        let [unsigned, scattered] = [(); 2].map(|()| codes(DType::U8, 0));
        let orders = &[channels[0], inner][usize::from(shape.len() == 2 || index % 2 == 0)..];
        let groups: Vec<_> = (0..channels[0].max(1))
            .flat_map(|_| draw.permutation(inner))
            .map(|k| (k / group) as i64)
            .collect();
        let zero_points = draw.integers([DType::U8, DType::I32][index / 2 % 2], &per_group, 0..levels);

        let mut per_block = per_group.clone();
        per_block[shape.len() - 2] = shape[shape.len() - 2].div_ceil(7);
        let mut fp8 = |scales: &[usize]| {
            Pack::new(draw.integers(DType::U8, shape, 0..256))
                .quant(Quant::Fp8)
                .scales(draw.parameter(scales))
        };
        cases.extend([
            fp8(&per_block).group_size(group).group_rows(7),
            fp8(&channels[..index % shape.len()]),
            Pack::new(draw.floats(shape)).quant(Quant::Fp8).group_size((index % 3 == 1).then_some(64)),
            Pack::new(draw.floats(shape)).quant(quant).group_size(Affine::GROUPS[index % 3]),
            symmetric,
            signed.offsets(draw.scaled(&per_group, 8.0)),
            unsigned.offsets(draw.scaled(&per_group, 8.0)),
            scattered.offsets(zero_points).group_indices(draw.indices(orders, &groups)),
        ]);
    }
    cases
}
