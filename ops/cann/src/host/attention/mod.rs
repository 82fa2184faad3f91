//! Attention. B is the batch, N the query heads, Sq and Skv the lengths, D and Dv the sizes of a head, and T
//! the tokens of sequences that lie end to end.

pub(crate) mod inference;
pub(crate) mod training;

use std::ops::Range;

use attention::variants::{Call, Corner, Place, Ragged};
use opwright_core::DType::{F32, I64};
use opwright_core::{Error, ErrorKind, Result, ensure, expect};

use super::unsupported;
use crate::lowering::{Operand, Steps};

operators! {
    attention/flash_attention_score: EntryPoints(&[
        &training::forward::FLASH_ATTENTION_SCORE,
        &training::forward::FLASH_ATTENTION_SCORE_V2,
        &training::forward::FLASH_ATTENTION_VAR_LEN_SCORE,
        &training::forward::FLASH_ATTENTION_VAR_LEN_SCORE_V4,
    ]),
    attention/flash_attention_score_grad: EntryPoints(&[
        &training::backward::FLASH_ATTENTION_SCORE_GRAD,
        &training::backward::FLASH_ATTENTION_SCORE_GRAD_V2,
        &training::backward::FLASH_ATTENTION_UNPADDING_SCORE_GRAD,
        &training::backward::FLASH_ATTENTION_UNPADDING_SCORE_GRAD_V4,
    ]),
    attention/prompt_flash_attention: EntryPoints(&[&inference::PROMPT_FLASH_ATTENTION_V3]),
    attention/incre_flash_attention: EntryPoints(&[&inference::INCRE_FLASH_ATTENTION_V4]),
    attention/fused_infer_attention_score: EntryPoints(&[&inference::FUSED_INFER_ATTENTION_SCORE_V4]),
}

/// The order of a tensor's axes, such as `BSND`. H is N times D.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Axes(&'static str);

impl Axes {
    /// Those of the inputs and of the output.
    fn of(layout: &'static str) -> [Self; 2] {
        <[_; 2]>::from(layout.split_once('_').unwrap_or((layout, layout))).map(Self)
    }

    fn is_packed(self) -> bool {
        self.0.contains('T')
    }

    /// The tensor as `[B, heads, S, D]`. Packed sequences share one entry of the batch.
    fn heads_first<'a>(self, name: &str, tensor: Operand<'a>, heads: usize) -> Result<Operand<'a>> {
        let refuse = || {
            Error::new(ErrorKind::Shape, name, format!("the layout {} with {heads} heads", self.0), tensor)
        };
        let split = |[first, second, width]: [usize; 3]| {
            tensor.reshape(&[first, second, heads, width / heads]).map_err(|_| refuse())
        };
        let arranged = match (self.0, tensor.shape()) {
            ("BSH", &[batch, len, width]) => split([batch, len, width])?.transpose(1, 2),
            ("SBH", &[len, batch, width]) => split([len, batch, width])?.transpose(0, 1)?.transpose(1, 2),
            ("BSND", [_, _, _, _]) => tensor.transpose(1, 2),
            ("BNSD", [_, _, _, _]) => Ok(tensor),
            ("NBSD", [_, _, _, _]) => tensor.transpose(0, 1),
            ("TND", [_, _, _]) => tensor.transpose(0, 1)?.with_axis(0),
            ("NTD", [_, _, _]) => tensor.with_axis(0),
            _ => Err(refuse()),
        }?;
        if arranged.shape()[1] == heads { Ok(arranged) } else { Err(refuse()) }
    }

    /// As [`Axes::heads_first`], for a tensor that must come out with this dtype and shape.
    fn shaped<'a>(
        self,
        name: &str,
        tensor: Operand<'a>,
        like: &Operand,
        shape: [usize; 4],
    ) -> Result<Operand<'a>> {
        expect::dtype(name, &tensor, like.dtype())?;
        let arranged = self.heads_first(name, tensor, shape[1])?;
        ensure!(
            arranged.shape() == shape,
            Shape,
            name,
            format!("B, N, S and D of {shape:?}, in the layout {}", self.0),
            tensor
        );
        Ok(arranged)
    }
}

fn extents(tensor: &Operand) -> [usize; 4] {
    std::array::from_fn(|axis| tensor.shape()[axis])
}

/// How long each sequence is, on the side of the queries or of the keys.
#[derive(Clone, Copy)]
pub(crate) enum Lengths<'l> {
    All(usize),
    Each(&'l [i64]),
    /// They lie end to end.
    Ends(&'l [i64]),
}

impl<'l> Lengths<'l> {
    /// For `count` sequences that each have room for `most`.
    fn padded(name: &str, lengths: Option<&'l [i64]>, count: usize, most: usize) -> Result<Self> {
        // Planning visits each one, and a tensor that is empty or broadcast may claim any number.
        ensure!(count <= 1 << 24, Shape, "q", "at most 2^24 sequences", count);
        let Some(lengths) = lengths else { return Ok(Self::All(most)) };
        ensure!(
            lengths.len() == 1 || lengths.len() >= count,
            Value,
            name,
            format!("one length, or {count}"),
            lengths.len()
        );
        let used = &lengths[..count.clamp(1, lengths.len())];
        ensure!(
            used.iter().all(|len| (0..=most as i64).contains(len)),
            Index,
            name,
            format!("lengths of 0 to {most}"),
            format!("{used:?}")
        );
        Ok(if let [len] = used { Self::All(*len as usize) } else { Self::Each(used) })
    }

    /// For `count` sequences that share `total`.
    pub(crate) fn packed(name: &str, ends: &'l [i64], count: usize, total: usize) -> Result<Self> {
        let fits = ends.len() == count
            && ends.is_sorted()
            && ends.iter().all(|end| (0..=total as i64).contains(end));
        ensure!(
            fits,
            Index,
            name,
            format!("{count} cumulative lengths of at most {total}"),
            format!("{ends:?}")
        );
        Ok(Self::Ends(ends))
    }

    pub(crate) fn of(self, sequence: usize) -> Range<usize> {
        match self {
            Self::All(len) => 0..len,
            Self::Each(lengths) => 0..lengths[sequence] as usize,
            Self::Ends(ends) => {
                sequence.checked_sub(1).map_or(0, |before| ends[before] as usize)..ends[sequence] as usize
            }
        }
    }
}

/// Which keys a query sees, apart from a full mask.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sparsity {
    diagonal: Option<Corner>,
    shift: i64,
    window: Option<usize>,
}

impl Sparsity {
    /// The rule of a sparse mode. For 7 and 8 it is that of the sequence that was cut.
    fn of_mode(mode: usize, [pre, next]: [i64; 2]) -> Result<Self> {
        let corner = if mode < 3 { Corner::TopLeft } else { Corner::BottomRight };
        match mode {
            1 => Ok(Self::default()),
            0 | 4 | 7 | 8 => {
                let span = i128::from(pre) + i128::from(next);
                ensure!(span >= 0, Value, "pre", format!("at least minus nextTokens, {next}"), pre);
                let window = usize::try_from(span + 1).unwrap_or(usize::MAX);
                Ok(Self { diagonal: Some(corner), shift: next, window: Some(window) })
            }
            _ => Ok(Self { diagonal: Some(corner), ..Self::default() }),
        }
    }

    /// The rule of a sparse mode, for a call with a mask; and the mask, if its elements count.
    fn new(mode: usize, bounds: [i64; 2], mask: Operand) -> Result<(Self, Option<Operand>)> {
        let template = if mode == 6 { [3072, 2048] } else { [2048, 2048] };
        let is_template =
            mask.is_empty() || mask.shape().ends_with(&template) && mask.len() == template[0] * template[1];
        let is_full = has_full_mask(mode);
        ensure!(
            is_full || is_template,
            Shape,
            "mask",
            format!("the template {template:?} of sparse mode {mode}"),
            mask
        );
        Ok((Self::of_mode(mode, bounds)?, is_full.then_some(mask)))
    }
}

/// Whether the mask of a sparse mode has an element for each score, and is no template.
fn has_full_mask(mode: usize) -> bool {
    matches!(mode, 0 | 1 | 5)
}

/// An empty mask stands for the template of a sparse mode that has one, and otherwise for null.
fn given_mask(mask: Option<Operand>, mode: usize) -> Option<Operand> {
    mask.filter(|mask| !(mask.is_empty() && has_full_mask(mode)))
}

/// The table of `count` places, which are worked out when the call runs.
pub(crate) fn write_places<'a>(
    count: usize,
    steps: &mut Steps<'a>,
    place: &mut dyn FnMut(usize) -> Result<Place>,
) -> Result<Operand<'a>> {
    let places = steps.scratch(I64, &[count, Place::WORDS])?;
    steps.serial("place the sequences", [places], |[places]| {
        let mut rows = places.as_mut_slice::<i64>().as_chunks_mut().0.iter_mut().enumerate();
        rows.try_for_each(|(index, row)| place(index).map(|place| *row = place.to_words()))
    })?;
    Ok(places)
}

/// A call with no masks yet. `lengths` gives each sequence's queries and keys.
pub(crate) fn plain_call<'a>(
    qkv: [Operand<'a>; 3],
    places: Operand<'a>,
    lengths: &dyn Fn(usize) -> [usize; 2],
    sparsity: Sparsity,
    scale: f64,
) -> Call<Operand<'a>> {
    let (mut longest, mut total) = ([0; 2], [0usize; 2]);
    for lengths in (0..places.rows()).map(lengths) {
        (0..2).for_each(|side| {
            (longest[side], total[side]) =
                (longest[side].max(lengths[side]), total[side].saturating_add(lengths[side]))
        });
    }
    let Sparsity { diagonal, shift, window } = sparsity;
    let batch = Ragged {
        places,
        longest,
        total,
        table: None,
        scales: None,
        rope: None,
        added: None,
        hidden: None,
        shift,
        dropout: None,
    };
    Call { qkv, batch, scale, diagonal, window, sinks: None }
}

/// A mask or a bias of four axes, repeated along the first two to `[sequences, heads]`.
fn for_each_head<'a>(name: &str, tensor: Operand<'a>, [sequences, heads]: [usize; 2]) -> Result<Operand<'a>> {
    let [.., rows, columns] = expect::axes(name, &tensor, ["B", "N", "Sq", "Skv"])?;
    tensor.broadcast_to(&[sequences, heads, rows, columns]).map_err(|error| error.of_argument(name))
}

/// Room for each query's greatest score and the sum of its weights, set as for one that sees nothing.
pub(crate) fn statistics<'a>(q: &Operand, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
    let statistics = steps.scratch(F32, q.with_width(2)?.shape())?;
    steps.serial("clear the statistics", [statistics], |[statistics]| {
        statistics.as_mut_slice::<f32>().as_chunks_mut().0.fill([f32::NEG_INFINITY, 0.0]);
        Ok(())
    })?;
    Ok(statistics)
}

/// Clears `[B, N, S, D]`, unless the sequences have `covered` all its tokens and so will write them.
fn clear_unless_covered(tensor: Operand, covered: usize, steps: &mut Steps) -> Result<()> {
    if covered == tensor.shape()[0] * tensor.shape()[2] {
        return Ok(());
    }
    steps.rows("clear the padding", [tensor], &|_, [row]| row.clear())
}

/// The native forward pass.
pub(crate) fn attend<'a>(
    call: &Call<Operand<'a>>,
    out: Operand<'a>,
    statistics: Option<Operand<'a>>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    expect::finite("scale", call.scale)?;
    if call.batch.total[0] == 0 || (out.is_empty() && statistics.is_none()) {
        return Ok(());
    }
    let second = statistics.map_or_else(|| steps.scratch(F32, &[0]), Ok)?;
    steps.kernel(
        [out, second],
        |hardware| call.map(|tensor| *tensor).tile(hardware),
        |tiling, outputs, context, workspace| {
            call.map(|tensor| *tensor.view()).attend(
                &mut outputs[..1 + usize::from(statistics.is_some())],
                tiling,
                context,
                workspace,
            )
        },
    )
}

/// The layout must be among those of this version.
fn check_layout(layout: &str, allowed: &[&str]) -> Result<()> {
    if allowed.contains(&layout) { Ok(()) } else { Err(unsupported("layout", allowed.join(" or "), layout)) }
}
