use opwright_core::{
    Accepts, DType, Draw, Error, ErrorKind, FLOAT, Layout, Output, Result, Tensor, ensure, expect, operator,
};
use opwright_gemm::{Affine, Coding, Quant, WeightShape, format};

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
    /// that give the least squared error. With either, a dequantised element may be rounded to the
    /// rows' dtype, and codes and offsets may be summed apart. `w8a8` is `int8` that also rounds each
    /// row of the input to 127 steps either side of zero, and multiplies integers; K must not exceed
    /// 131072. A channel, a group or a row that is not finite gives NaN.
    ///
    /// A channel or a group that already lies on a grid `scale * (code - offset)` keeps it, whichever
    /// codes it uses, as after quantisation-aware training. If its values were rounded to a 16-bit
    /// type that tells its levels apart, those of `unpack` round to them again. The scale and the offset
    /// are kept in f32 for `int8` and in bf16 for `int4`; pass `scales` for an `int4` grid that needs more.
    pub fn pack -> Pack, PACK;
    formula: "unpack(pack(weight)) = weight\nunpack(pack(codes, quant, scales=s, offsets=z)) = s * (codes - z)",
    required {
        /// `[N, K]`, or `[E, N, K]` for groups or experts. With `scales`, it holds codes, one in each
        /// element: i8 (-8 to 7 for `int4`) or u8 (0 to 15).
        weight: tensor(Accepts::dtypes(&[DType::F32, DType::F16, DType::Bf16, DType::I8, DType::U8]).any_strides()),
    }
    optional {
        /// Without it, the elements are kept exactly.
        quant: value(Quant),
        /// For `int4`, how many values of k share a scale: 32 (the default), 64 or 128. The last
        /// group may be short.
        group_size: value(usize),
        /// For a weight that is quantised already: `[..., N]`, or `[..., N, groups]` for `int4`.
        /// They are kept exactly.
        scales: tensor(FLOAT.any_strides()),
        /// The zero points that go with `scales`, of the same shape. Without them, each is 0.
        offsets: tensor(FLOAT.any_strides()),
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
    pub(crate) fn coding(&self) -> Result<Option<Affine>> {
        let Some(quant) = self.quant else {
            for (name, given) in
                [("group_size", self.group_size.is_some()), ("scales", self.scales.is_some())]
            {
                ensure!(!given, Value, name, "quant to be set with it", "no quant");
            }
            return Ok(None);
        };
        let refuse = || {
            let expected = match quant {
                Quant::Int4 => format!("one of {:?}", Affine::GROUPS),
                _ => format!("none, since {} has a scale for each channel", quant.name()),
            };
            Error::new(ErrorKind::Value, "group_size", expected, self.group_size.unwrap_or(0))
        };
        Affine::new(quant, self.group_size, self.scales.is_some()).map(Some).ok_or_else(refuse)
    }
}

fn infer(args: &Pack<Layout>) -> Result<[Layout; 1]> {
    let (Pack { weight, scales, offsets, .. }, coding) = (args, args.coding()?);
    let expected = if scales.is_some() {
        "codes of i8 or u8, to go with scales"
    } else {
        "a floating tensor, or codes with scales"
    };
    ensure!(weight.dtype().is_float() == scales.is_none(), Type, "weight", expected, weight);
    ensure!(
        scales.is_some() || offsets.is_none(),
        Value,
        "offsets",
        "scales to be given with them",
        "no scales"
    );
    let shape = WeightShape::plain_layout("weight", weight)?;
    if let (Some(scales), Some(coding)) = (scales, coding) {
        let channels = &weight.shape()[..weight.rank() - 1];
        if coding.quant() == Quant::Int4 || scales.rank() == weight.rank() {
            expect::shape("scales", scales, weight.with_width(coding.scales(shape.inner))?.shape())?;
        } else {
            expect::shape("scales", scales, channels)?;
        }
        offsets.iter().try_for_each(|offsets| expect::shape("offsets", offsets, scales.shape()))?;
    }
    Ok([format::encode(&shape.packed(coding.map(Coding::Affine)))?])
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
pub(super) fn samples(draw: &mut Draw) -> Vec<Pack<Tensor>> {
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
