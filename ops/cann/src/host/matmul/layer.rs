//! A weight in any of CANN's storage forms, with the tensors that belong to it.

use std::ops::Range;

use gmm::variants::{Affine, PANEL, Pairs, Source, Stored, Weight, WeightShape};
use opwright_core::DType::{Bf16, F32, I8, I32, I64, U8};
use opwright_core::{DType, Isa, Result, ensure};

use crate::host::{absent, like, present, typed, unsupported};
use crate::lowering::Operand;

/// Rows and columns in a tile of `FRACTAL_NZ`.
const TILE: [usize; 2] = [16, 32];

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
pub(super) struct Layer<'a> {
    /// `[G, K, N]`, with one axis halved for 4-bit codes. If it is `tiled`, `[G, N / 32, K / 16, 16, 32]`, or
    /// where the strides allow it `[G, N / 32, K, 32]`.
    pub(super) weight: Operand<'a>,
    pairs: Pairs,
    tiled: bool,
    pub(super) inner: usize,
    pub(super) columns: usize,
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
            (I8, &[_, across, down, rows, columns]) if [rows, columns] == TILE && down * rows == inner => {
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
        let joined =
            tiled.then(|| weight.reshape(&[weight.shape()[0], weight.shape()[1], inner, TILE[1]]).ok());
        let weight = joined.flatten().unwrap_or(weight);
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
        if dtype == I8 {
            if weight.dtype() != I8 {
                return Err(unsupported(
                    name,
                    "i8, like x",
                    if weight.dtype() == U8 { "i4" } else { weight.dtype().name() },
                ));
            }
            ensure!(
                inner <= Affine::MOST_BYTE_PRODUCTS,
                Shape,
                name,
                "a K of at most 2^17, whose sums fit i32",
                given
            );
            (layer.bias, layer.scale) = (
                per_column(bias, &[I32, F32, DType::F16, Bf16])?,
                per_column(scale, &[F32, DType::F16, Bf16, I64])?,
            );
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
        if given.rank() == 2 + usize::from(stacked) {
            let runs = given.shape()[given.rank() - 2];
            typed(scales.0, &given, &[dtype], &[weight.shape()[0], runs, columns][usize::from(!stacked)..])?;
            ensure!(
                runs > 0 && inner.is_multiple_of(runs),
                Shape,
                scales.0,
                format!("rows that divide the weight's {inner}"),
                given
            );
        } else {
            per_column(scales, &[dtype])?;
        }
        let in_runs = |tensor| {
            with_group(tensor)
                .and_then(|tensor| if tensor.rank() == 2 { tensor.with_axis(1) } else { Ok(tensor) })
        };
        layer.antiquant = [Some(in_runs(given)?), offsets.1.map(in_runs).transpose()?];
        Ok(layer)
    }
}

impl Layer<'_> {
    pub(super) fn groups(&self) -> usize {
        self.weight.shape()[0]
    }

    /// What the products make of the weight, for rows of `dtype`.
    pub(super) fn shape(&self, dtype: DType, isa: Isa) -> Result<WeightShape> {
        match self.weight.dtype().is_float() {
            true => WeightShape::new("weight", &*self.weight.transpose(1, 2)?),
            false => Ok(WeightShape::sourced([self.groups(), self.columns, self.inner], dtype, isa)),
        }
    }

    /// The weight itself, while a call runs.
    pub(super) fn open(&self, dtype: DType, isa: Isa) -> Result<Weight<'_>> {
        match self.weight.dtype().is_float() {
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
        let (weight, [height, width]) = (*self.weight.view(), TILE);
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
                lanes.iter_mut().zip(columns.clone()).for_each(|(lane, column)| *lane = numbers.get(column));
            }
        }
        (both, (k / run + 1) * run)
    }
}
