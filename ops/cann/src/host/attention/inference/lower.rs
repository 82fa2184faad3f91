//! From the arguments of inference to calls of the kernels.

use attention::variants::Place;
use opwright_core::DType::{F32, I8};
use opwright_core::{Result, ensure, expect};

use super::cache::Cache;
use super::outputs::{Quantiser, wanted_lse, write_lse};
use super::queries::Queries;
use super::{INCRE_FLASH_ATTENTION_V4, Inference, PROMPT_FLASH_ATTENTION_V3};
use crate::host::attention::{
    Axes, Sparsity, attend, check_layout, clear_unless_covered, extents, for_each_head, given_mask,
    plain_call, statistics, write_places,
};
use crate::host::{present, selector, unsupported, with_an_axis};
use crate::lowering::{Operand, Steps};

pub(super) fn inference<'a>(args: &Inference<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let [axes, out_axes] = Axes::of(args.layout.name());
    ensure!(args.heads > 0, Value, "heads", "1 or more", args.heads);
    let q = axes.heads_first("q", args.q, args.heads)?;
    args.check_version(&q)?;
    let [batch, heads, room, _] = extents(&q);
    let like_out = if args.out.dtype() == I8 || q.dtype() == I8 { args.out } else { q };
    let arrange_out = |size| out_axes.shaped("out", args.out, &like_out, [batch, heads, room, size]);
    if batch == 0 || room == 0 {
        // Its lengths, table and scales may be empty too, and so have been taken for null.
        return arrange_out(out_axes.heads_first("out", args.out, heads)?.width()).map(drop);
    }

    let queries = Queries::new(args, axes, q, steps)?;
    let cache = Cache::new(args, &queries, steps)?;
    let masks = Masks::new(args, &queries, cache.reach())?;
    let sinks = args.sinks.map(with_an_axis).transpose()?;
    sinks.iter().try_for_each(|sinks| expect::shape("sinks", sinks, &[heads]))?;
    let out = arrange_out(cache.value_size())?;
    let lse = wanted_lse(args, &q)?;
    let quantiser = Quantiser::new(args, &out, steps)?;

    let places = write_places(queries.count, steps, &mut |index| queries.place(index, cache.place(index)?))?;
    let q = queries.prepare(steps)?;
    let stored = cache.prepare(places, queries.dtype, steps)?;
    let result = if quantiser.is_some() { steps.scratch(F32, out.shape())? } else { out };
    let found = lse.map(|_| statistics(&q, steps)).transpose()?;
    let total = queries.total();
    clear_unless_covered(result, total, steps)?;
    // A list has a tensor, and so a call, for each sequence.
    let parts = stored.keys.parts();
    for part in 0..parts {
        let own = |tensor: Operand<'a>| if parts == 1 { Ok(tensor) } else { tensor.slice(0, part..part + 1) };
        let lengths = |index| [queries.len(part + index), cache.len(part + index)];
        let qkv = [own(q)?, stored.keys.part(part), stored.values.part(part)];
        let mut call = plain_call(qkv, own(places)?, &lengths, masks.sparsity, args.scale);
        call.sinks = sinks;
        call.batch.added = masks.pse.map(own).transpose()?.map(|pse| (pse, 1.0));
        call.batch.hidden = masks.hidden.map(own).transpose()?;
        call.batch.table = stored.table;
        call.batch.rope = stored.rope;
        if let Some([of_keys, of_values]) = stored.scales {
            call.batch.scales = Some([own(of_keys)?, own(of_values)?]);
        }
        attend(&call, own(result)?, found.map(own).transpose()?, steps)?;
    }

    if let Some((found, lse)) = found.zip(lse) {
        write_lse(found, lse, steps)?;
    }
    let is_query = |entry, position| {
        if axes.is_packed() {
            return position < total;
        }
        let [queries, _] = Place::read(places.view(), entry).tokens();
        queries.contains(&position)
    };
    quantiser.map_or(Ok(()), |quantiser| quantiser.write(result, out, &is_query, steps))
}

impl Inference<'_> {
    /// Those of the inputs.
    pub(super) fn axes(&self) -> Axes {
        let [inputs, _] = Axes::of(self.layout.name());
        inputs
    }

    /// Refuses what only the fused version takes. `q` is `[B, N, Sq, D]`.
    fn check_version(&self, q: &Operand) -> Result<()> {
        let layout = self.layout.name();
        if std::ptr::eq(self.definition, &PROMPT_FLASH_ATTENTION_V3) {
            check_layout(layout, &["BSH", "BSND", "BNSD", "TND", "BNSD_BSND"])?;
        } else if std::ptr::eq(self.definition, &INCRE_FLASH_ATTENTION_V4) {
            check_layout(layout, &["BSH", "BSND", "BNSD"])?;
            if q.dtype() == I8 {
                return Err(unsupported("q", "f16 or bf16, in decoding alone", "i8"));
            }
            ensure!(q.shape()[2] <= 1, Shape, "q", "one query for each sequence", self.q);
        }
        Ok(())
    }
}

/// What changes the scores. The tensors are `[B, N, rows, columns]`.
struct Masks<'a> {
    sparsity: Sparsity,
    pse: Option<Operand<'a>>,
    hidden: Option<Operand<'a>>,
}

impl<'a> Masks<'a> {
    /// The tensors must have so many `columns`.
    fn new(args: &Inference<'a>, queries: &Queries, columns: usize) -> Result<Self> {
        let mode = if queries.decodes { 1 } else { selector("mode", args.mode, 4)? };
        let (sparsity, hidden) = match given_mask(args.mask, mode) {
            Some(mask) => Sparsity::new(mode, [args.pre, args.next], mask)?,
            // With no mask, these see every key whether or not their rule counts.
            None if mode <= 1 || (mode == 3 && queries.longest() <= 1) => Default::default(),
            None => present("mask", None, "for sparse modes 2 to 4")?,
        };
        let four_axes = |mask: Operand<'a>| match mask.rank() {
            2 => mask.with_axis(usize::from(queries.decodes))?.with_axis(1),
            3 => mask.with_axis(1),
            _ => Ok(mask),
        };
        let rows = queries.reach();
        let arrange = |name, tensor| {
            let tensor = for_each_head(name, tensor, [queries.count, args.heads])?;
            let fits = tensor.shape()[2] >= rows && tensor.width() >= columns;
            ensure!(fits, Shape, name, format!("at least {:?} for Sq and Skv", [rows, columns]), tensor);
            Ok(tensor)
        };
        let pse = args.pse.map(|pse| arrange("pse", pse)).transpose()?;
        let hidden = hidden.map(|mask| arrange("mask", four_axes(mask)?)).transpose()?;
        Ok(Self { sparsity, pse, hidden })
    }
}
