//! A weight in any of CANN's storage forms, with the tensors that belong to it.

use std::ops::Range;

use gmm::variants::{Affine, PANEL, Pairs, Source, Stored, Weight, WeightShape};
use opwright_core::DType::{Bf16, F16, F32, I8, I32, I64, U8};
use opwright_core::{DType, Isa, Result, ensure};

use crate::host::{absent, like, present, typed, unsupported};
use crate::lowering::Operand;

/// The rows in a tile of `FRACTAL_NZ`, and the bytes in each.
const TILE_ROWS: usize = 16;
const TILE_BYTES: usize = 32;

/// An argument's name, and the tensor unless it is null.
pub(super) type Named<'a> = (&'static str, Option<Operand<'a>>);

/// The arguments that make a [`Layer`]. If it is `stacked`, each has the axis G in front.
pub(super) struct Parts<'a> {
    pub(super) stacked: bool,
    pub(super) weight: (&'static str, Operand<'a>),
    pub(super) bias: Named<'a>,
    /// For the integer sums of rows of `i8`.
    pub(super) scale: Named<'a>,
    /// The scales and offsets of codes that multiply floats.
    pub(super) antiquant: [Named<'a>; 2],
}

/// Every tensor has the axis G in front.
#[derive(Clone, Copy)]
pub(crate) struct Layer<'a> {
    /// `[G, K, N]`, with one axis halved for 4-bit codes. If it is `tiled`, with C columns in a tile,
    /// `[G, N / C, K, C]`, or for codes whose strides do not allow that `[G, N / C, K / 16, 16, C]`.
    pub(super) weight: Operand<'a>,
    pairs: Pairs,
    pub(super) tiled: bool,
    pub(super) inner: usize,
    pub(crate) columns: usize,
    /// `[G, N]`.
    pub(super) bias: Option<Operand<'a>>,
    /// `[G, N]`.
    pub(super) scale: Option<Operand<'a>>,
    /// `[G, Q, N]`, each for `K / Q` rows.
    antiquant: [Option<Operand<'a>>; 2],
}

impl<'a> Parts<'a> {
    /// Checks them for rows of `dtype` that are `inner` long.
    pub(super) fn check(self, dtype: DType, inner: usize) -> Result<Layer<'a>> {
        let Self { stacked, weight: (name, given), bias, scale, antiquant: [scales, offsets] } = self;
        let with_group = |tensor: Operand<'a>| if stacked { Ok(tensor) } else { tensor.with_axis(0) };
        let weight = with_group(given).map_err(|error| error.of_argument(name))?;
        let form = match (weight.dtype(), weight.shape()) {
            (U8, &[_, rows, pairs]) if rows == inner => Some((Pairs::Columns, 2 * pairs)),
            (U8, &[_, pairs, columns]) if 2 * pairs == inner => Some((Pairs::Rows, columns)),
            (I8 | F16 | Bf16, &[_, across, down, TILE_ROWS, columns])
                if columns * weight.dtype().size() == TILE_BYTES && down * TILE_ROWS == inner =>
            {
                Some((Pairs::None, across * columns))
            }
            (_, &[_, rows, columns]) if rows == inner => Some((Pairs::None, columns)),
            _ => None,
        };
        ensure!(
            form.is_some(),
            Shape,
            name,
            format!("the shape [{}{inner}, N]", if stacked { "groups, " } else { "" }),
            given
        );
        let ((pairs, columns), tiled) = (form.unwrap_or((Pairs::None, 0)), weight.rank() > 3);
        let joined = tiled
            .then(|| weight.reshape(&[weight.shape()[0], weight.shape()[1], inner, weight.width()]).ok());
        let weight = joined.flatten().unwrap_or(weight);
        let is_readable = !tiled || weight.dtype() == I8 || weight.rank() == 4 && weight.has_dense_rows();
        ensure!(
            is_readable,
            Shape,
            name,
            "tiles of floats that follow each other along K",
            format!("{:?}", *given)
        );
        let per_column = |(name, tensor): Named<'a>, dtypes: &[DType]| {
            let shape = &[weight.shape()[0], columns][usize::from(!stacked)..];
            tensor
                .map(|tensor| typed(name, &tensor, dtypes, shape).and_then(|()| with_group(tensor)))
                .transpose()
        };
        let mut layer =
            Layer { weight, pairs, tiled, inner, columns, bias: None, scale: None, antiquant: [None; 2] };

        if dtype == I8 || weight.dtype().is_float() {
            [scales, offsets]
                .iter()
                .try_for_each(|(name, tensor)| absent(name, tensor, " unless floats multiply codes"))?;
        }
        if dtype == I8 && weight.dtype() == U8 {
            layer.bias = per_column(bias, &[F32])?;
            let scales = present(scale.0, scale.1, "for a weight of i4")?;
            layer.antiquant[0] = Some(layer.in_runs(scale.0, scales, I64, stacked)?);
            return Ok(layer);
        }
        if dtype == I8 {
            if weight.dtype() != I8 {
                return Err(unsupported(name, "i8 or i4, for x of i8", weight.dtype()));
            }
            ensure!(
                inner <= Affine::MOST_BYTE_PRODUCTS,
                Shape,
                name,
                "a K of at most 2^17, whose sums fit i32",
                given
            );
            (layer.bias, layer.scale) =
                (per_column(bias, &[I32, F32, F16, Bf16])?, per_column(scale, &[F32, F16, Bf16, I64])?);
            return Ok(layer);
        }
        absent(scale.0, &scale.1, " unless x is i8")?;
        layer.bias = per_column(bias, &[dtype, F32][..1 + usize::from(dtype == Bf16)])?;
        if weight.dtype().is_float() {
            ensure!(weight.dtype() == dtype, Type, name, format!("{dtype} like x, or codes"), given);
            return Ok(layer);
        }
        if dtype == F32 {
            return Err(unsupported(name, "f32, like x", "codes"));
        }
        let given = present(scales.0, scales.1, "for a weight of codes")?;
        offsets.1.iter().try_for_each(|tensor| like(offsets.0, tensor, &given))?;
        layer.antiquant = [
            Some(layer.in_runs(scales.0, given, dtype, stacked)?),
            offsets.1.map(|tensor| layer.in_runs(offsets.0, tensor, dtype, stacked)).transpose()?,
        ];
        Ok(layer)
    }
}

impl<'a> Layer<'a> {
    /// One matrix alone, to multiply rows of `dtype` that are `inner` long. For floats it is no codes.
    pub(crate) fn bare(name: &'static str, weight: Operand<'a>, dtype: DType, inner: usize) -> Result<Self> {
        typed(name, &weight, &[dtype], weight.shape())?;
        let none = ("", None);
        Parts { stacked: false, weight: (name, weight), bias: none, scale: none, antiquant: [none; 2] }
            .check(dtype, inner)
    }

    /// Checks `[G?, N]` or `[G?, Q, N]` for Q equal runs of K, and returns it as `[G, Q, N]`.
    fn in_runs(&self, name: &str, tensor: Operand<'a>, dtype: DType, stacked: bool) -> Result<Operand<'a>> {
        let first = usize::from(!stacked);
        let has_runs = tensor.rank() == 3 - first;
        let runs = if has_runs { tensor.shape()[tensor.rank() - 2] } else { 1 };
        let shape = [self.groups(), runs, self.columns];
        let without_runs = [self.groups(), self.columns];
        typed(name, &tensor, &[dtype], if has_runs { &shape[first..] } else { &without_runs[first..] })?;
        let expected = || format!("rows that divide the weight's {}", self.inner);
        ensure!(runs > 0 && self.inner.is_multiple_of(runs), Shape, name, expected(), tensor);
        tensor.reshape(&shape)
    }

    /// Whether it holds 4-bit codes.
    pub(super) fn is_i4(&self) -> bool {
        self.pairs != Pairs::None
    }

    pub(super) fn groups(&self) -> usize {
        self.weight.shape()[0]
    }

    /// What the products make of the weight, for rows of `dtype`.
    pub(crate) fn shape(&self, dtype: DType, isa: Isa) -> Result<WeightShape> {
        match self.weight.dtype().is_float() {
            true if self.tiled => Ok(WeightShape::tiled(&self.weight)),
            true => WeightShape::new("weight", &*self.weight.transpose(1, 2)?),
            false => Ok(WeightShape::sourced([self.groups(), self.columns, self.inner], dtype, isa)),
        }
    }

    /// The weight itself, while a call runs.
    pub(crate) fn open(&self, dtype: DType, isa: Isa) -> Result<Weight<'_>> {
        match self.weight.dtype().is_float() {
            true if self.tiled => Ok(Weight::tiled(*self.weight.view())),
            true => Weight::new("weight", self.weight.view().transpose(1, 2)?),
            false => Weight::sourced(self.shape(dtype, isa)?, self),
        }
    }

    /// One of its groups alone.
    pub(super) fn group(self, group: usize) -> Result<Self> {
        let [weight, bias, scale, scales, offsets] =
            [Some(self.weight), self.bias, self.scale, self.antiquant[0], self.antiquant[1]]
                .map(|tensor| tensor.map(|tensor| tensor.slice(0, group..group + 1)).transpose());
        Ok(Self {
            weight: weight?.unwrap_or(self.weight),
            bias: bias?,
            scale: scale?,
            antiquant: [scales?, offsets?],
            ..self
        })
    }
}

/// The second half of a gated product may start at any column, though never inside a panel of tiles.
impl Source for Layer<'_> {
    fn codes(&self, group: usize, k: usize, column: usize) -> Stored<'_> {
        let (weight, [height, width]) = (*self.weight.view(), [TILE_ROWS, TILE_BYTES]);
        let (bytes, first) = match (self.tiled, weight.rank()) {
            (false, _) => (weight.matrix(&[group]), [k, column]),
            (true, 4) => (weight.matrix(&[group, column / width]), [k, column % width]),
            (true, _) => (weight.matrix(&[group, column / width, k / height]), [k % height, column % width]),
        };
        Stored { bytes, pairs: self.pairs, first }
    }

    fn scales(&self, group: usize, columns: Range<usize>, k: usize) -> ([[f32; PANEL]; 2], usize) {
        let runs = self.antiquant[0].map_or(1, |scales| scales.shape()[1]);
        let (run, mut both) = (self.inner / runs, [[0.0; PANEL]; 2]);
        for (lanes, tensor) in both.iter_mut().zip(&self.antiquant) {
            if let Some(numbers) = tensor.as_ref().map(|tensor| tensor.row(group * runs + k / run)) {
                // Those for rows of i8 are the low halves of words.
                let is_packed = tensor.is_some_and(|tensor| tensor.dtype() == I64);
                for (lane, column) in lanes.iter_mut().zip(columns.clone()) {
                    *lane = if is_packed {
                        f32::from_bits(numbers.integer(column) as u32)
                    } else {
                        numbers.get(column)
                    };
                }
            }
        }
        (both, (k / run + 1) * run)
    }
}
