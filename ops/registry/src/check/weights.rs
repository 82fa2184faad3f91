//! The forms that the weights of a case take in turn.

use std::fmt;

use gmm::{BlockFormat, Quant, pack, pack_blocks, unpack};
use opwright_core::reference::{Array, Expected, InputScales, Quantised};
use opwright_core::{Context, DType, Definition, Draw, Result, Tensor, Value, View};

use super::is_weight;

/// A way to pack a weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// Its floats are kept.
    Floats,
    /// They are quantised, perhaps with a group size.
    Mode(Quant, Option<usize>),
    /// Random blocks take their place.
    Blocks(BlockFormat),
}

impl Format {
    /// The block formats that a weight with this K can have.
    pub fn fitting(inner: usize) -> Vec<Self> {
        let fits = |format: &BlockFormat| inner.is_multiple_of(format.block_values());
        BlockFormat::ALL.iter().copied().filter(fits).map(Self::Blocks).collect()
    }

    /// Packs a plain weight.
    pub fn pack(self, weight: View, draw: &mut Draw, context: &Context) -> Result<Tensor> {
        match self {
            Self::Floats => pack(weight).run(context),
            Self::Mode(quant, group_size) => pack(weight).quant(quant).group_size(group_size).run(context),
            Self::Blocks(format) => {
                pack_blocks(&format.random_blocks(draw, weight.shape()), format).run(context)
            }
        }
    }

    /// What a reference is given for a packed weight that multiplies rows of `dtype`: the values that `unpack` finds.
    pub fn values(self, packed: View, dtype: DType, context: &Context) -> Result<Array> {
        let in_blocks = |values| Some(Quantised { rounding: DType::F32, input: InputScales::Blocks(values) });
        let quantised = match self {
            Self::Floats => None,
            Self::Mode(Quant::W8a8, None) => Some(Quantised { rounding: dtype, input: InputScales::Row }),
            Self::Mode(Quant::W8a8 | Quant::W4a8, _) => in_blocks(32),
            Self::Mode(..) => Some(Quantised { rounding: dtype, input: InputScales::None }),
            Self::Blocks(format) => in_blocks(if format.block_values() == 256 { 256 } else { 32 }),
        };
        Ok(Array { quantised, ..Array::new(&unpack(packed).run(context)?.view()) })
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Floats => f.write_str("packed"),
            Self::Mode(quant, None) => f.write_str(quant.name()),
            Self::Mode(quant, Some(size)) => write!(f, "{} in groups of {size}", quant.name()),
            Self::Blocks(format) => f.write_str(format.name()),
        }
    }
}

/// For each run of a case, the formats of its weights.
///
/// Every case takes every mode of `pack`. Block formats need a K of whole blocks, and the floating types share out
/// those that fit, so a sample meets them all. The weights of one call differ in format.
pub(super) fn rounds(definition: &Definition, args: &[Value<View>]) -> Vec<Vec<Format>> {
    let named = definition.params.iter().zip(args);
    let weights: Vec<_> =
        named.filter(|(param, _)| is_weight(param.kind)).flat_map(|(_, value)| value.tensors()).collect();
    let Some(first) = weights.first() else { return Vec::new() };
    let share = DType::FLOATS.iter().position(|&dtype| dtype == first.dtype()).unwrap_or(0);
    let start = share + first.rows();

    let group_size = |turn: usize| Some([32, 64, 128][turn % 3]);
    let modes = Quant::ALL
        .iter()
        .map(|&quant| Format::Mode(quant, group_size(start).filter(|_| quant == Quant::W4a8)));
    let alike = [Format::Floats, Format::Mode(Quant::W8a8, group_size(start + 1))].into_iter().chain(modes);

    let fitting: Vec<_> = weights.iter().map(|weight| Format::fitting(weight.width())).collect();
    let most = fitting.iter().map(Vec::len).max().unwrap_or(0);
    let blocks = (start..start + most).step_by(DType::FLOATS.len()).map(|turn| {
        let pick = |(index, formats): (usize, &Vec<Format>)| {
            (turn + 4 * index).checked_rem(formats.len()).map_or(Format::Floats, |place| formats[place])
        };
        fitting.iter().enumerate().map(pick).collect()
    });
    alike.map(|format| vec![format; weights.len()]).chain(blocks).collect()
}

/// The words for these formats, in the conditions of a failure.
pub(super) fn describe(formats: &[Format]) -> String {
    let names: Vec<_> = formats.iter().map(Format::to_string).collect();
    format!(", with weights that are {}", names.join(", "))
}

/// What becomes of a plain weight whose format is [`Format::Floats`].
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Floats {
    Packed,
    Plain,
}

/// A call with its weights packed.
pub(super) struct Packed {
    pub(super) args: Vec<Value<Tensor>>,
    /// If any is quantised or came packed, the reference for the values that they now have.
    pub(super) expected: Option<Vec<Vec<Expected>>>,
}

impl Packed {
    /// `formats` has one for each weight. A weight that is packed already must be in its format.
    pub(super) fn new(
        definition: &Definition,
        plain: &[Value<View>],
        formats: &[Format],
        floats: Floats,
        context: &Context,
    ) -> Result<Self> {
        let mut draw = Draw::new(DType::F32, 1);
        let mut remaining = formats.iter();
        let (mut args, mut arrays) = (Vec::new(), Vec::new());
        let mut has_own_values = false;
        for (param, value) in definition.params.iter().zip(plain) {
            let (Value::Tensor(weight), true) = (value, is_weight(param.kind)) else {
                args.push(value.try_map(|view| view.to_tensor())?);
                arrays.push(value.map(Array::new));
                continue;
            };
            let format = remaining.next().expect("each weight has a format");
            if (*format, floats) == (Format::Floats, Floats::Plain) && weight.dtype().is_float() {
                args.push(Value::Tensor(weight.to_tensor()?));
                arrays.push(value.map(Array::new));
                continue;
            }
            let came_packed = weight.dtype() == DType::U8;
            let packed =
                if came_packed { weight.to_tensor()? } else { format.pack(*weight, &mut draw, context)? };
            // Such a weight has no floating type, so the first argument's stands for that of the rows.
            let rows = if came_packed { plain[0].tensors()[0].dtype() } else { weight.dtype() };
            arrays.push(Value::Tensor(format.values(packed.view(), rows, context)?));
            args.push(Value::Tensor(packed));
            has_own_values |= came_packed || *format != Format::Floats;
        }
        Ok(Self { args, expected: has_own_values.then(|| definition.reference_of(&arrays)).transpose()? })
    }
}
