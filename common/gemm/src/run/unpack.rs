//! Reading a weight back as rows of floats.

use opwright_core::{Context, Element, Result, Split, Token, View, ViewMut, bf16, with_float};
use opwright_simd::{Float, Span, SpanMut};

use super::Weight;
use crate::format::{self, LINE, PANEL};
use crate::fp8;
use crate::quant::{Affine, Coding, Quant, field_at};
use crate::shape::Form;

impl Weight<'_> {
    /// Writes this packed weight as a plain one: bit for bit, or dequantised. `split` is over the rows of `out`.
    pub fn unpack(&self, context: &Context, split: Split, out: &mut ViewMut) -> Result<()> {
        self.gather_rows(context, split, &|row| row, out)
    }

    /// Fills each row of `out` with the weight's row `pick(row)`, counted through all groups. `out` may have any
    /// floating type, and `split` is over its rows. Panics if a pick is out of range, or the widths differ.
    pub fn gather_rows(
        &self,
        context: &Context,
        split: Split,
        pick: &(dyn Fn(usize) -> usize + Sync),
        out: &mut ViewMut,
    ) -> Result<()> {
        let shape = self.shape();
        let dtype = out.dtype();
        let tensor = *self.tensor()?;
        let stored = if shape.form == Form::Packed { tensor.reshape(&[tensor.len()])? } else { tensor };
        context.for_rows(split, [out], |rows, [out]| {
            for row in rows {
                let picked = pick(row);
                let (group, column) = (picked / shape.columns, picked % shape.columns);
                with_float!(dtype, T => self.unpack_row::<T>(context.token(), &stored, group, column, out.row(row)));
            }
        });
        Ok(())
    }

    /// Writes the K values of one output channel, each rounded once if `T` cannot hold it. `stored` is the
    /// weight's tensor, with one axis if it is packed.
    fn unpack_row<T: Float + Element>(
        &self,
        token: Token,
        stored: &View,
        group: usize,
        column: usize,
        to: SpanMut<T>,
    ) {
        let shape = self.shape();
        assert!(group < shape.groups && column < shape.columns && to.len() == shape.inner);
        if shape.form != Form::Packed {
            let row = group * shape.columns + column;
            return match shape.form {
                Form::InnerDense if shape.dtype == T::DTYPE => to.copy_from(stored.row(row)),
                Form::InnerDense => with_float!(shape.dtype, U => {
                    let from = stored.row::<U>(row);
                    convert(to, |k| from.get(k));
                }),
                _ => with_float!(shape.dtype, U => convert(to, |k| stored.get::<U>(row, k))),
            };
        }

        let index = group * shape.panels() + column / PANEL;
        let panel = stored.row::<u8>(0).slice(shape.panel_offset(index)..shape.panel_offset(index + 1));
        let channel = column % PANEL;
        match shape.coding {
            Some(Coding::Affine(coding)) if coding.quant == Quant::Fp8 => {
                dequantise_fp8(coding, panel, channel, to)
            }
            Some(Coding::Affine(coding)) => dequantise(coding, panel.cast(), channel, to),
            Some(Coding::Blocks(coding)) => {
                let order = self.permutation(group);
                coding.read_channel(token, panel, channel, shape.inner, |first, values| match order {
                    None => convert(to.slice(first..first + values.len()), |k| values[k]),
                    // An index from a damaged weight must not lead outside the row.
                    Some(order) => (first..).zip(values).for_each(|(place, &value)| {
                        to.set((order.get(place) as usize).min(to.len() - 1), T::narrow(value));
                    }),
                });
            }
            None => with_float!(shape.dtype, U => {
                let from = panel.cast::<U>();
                convert(to, |k| from.get(format::position(U::DTYPE, channel, k)));
            }),
        }
    }
}

/// Fills `to` with `element(k)`. Between equal types it keeps every bit, those of a NaN too.
fn convert<T: Float, U: Float>(to: SpanMut<T>, element: impl Fn(usize) -> U) {
    for k in 0..to.len() {
        let value = element(k);
        to.set(k, if T::KIND == U::KIND { bytemuck::cast(value) } else { T::narrow(value.widen()) });
    }
}

fn dequantise_fp8<T: Float>(coding: Affine, panel: Span<u8>, channel: usize, to: SpanMut<T>) {
    let mut ks = 0..to.len();
    for (scales, lines) in coding.runs(0..to.len().div_ceil(coding.depth())) {
        let scale = panel.cast::<f32>().get(scales * PANEL + channel);
        for (at, k) in (lines.start * LINE + channel..lines.end * LINE).step_by(PANEL).zip(&mut ks) {
            to.set(k, T::narrow(fp8::decode(panel.get(at)) * scale));
        }
    }
}

fn dequantise<T: Float>(coding: Affine, panel: Span<u32>, channel: usize, to: SpanMut<T>) {
    let word = |line: usize| panel.get(line * LINE / 4 + channel);
    let bits = coding.bits();
    let depth = coding.depth();
    for (step, first) in (0..to.len()).step_by(depth).enumerate() {
        let scales = coding.scale_line(step);
        let [scale, offset] = if coding.f32_scales {
            [word(scales), word(scales + 1)].map(f32::from_bits)
        } else {
            bytemuck::cast::<u32, [bf16; 2]>(word(scales)).map(bf16::to_f32)
        };
        let codes = word(coding.code_line(step)) ^ if coding.quant == Quant::W8a8 { 0x8080_8080 } else { 0 };
        for k in 0..depth.min(to.len() - first) {
            let code = (codes << (32 - bits - field_at(bits, k))) as i32 >> (32 - bits);
            to.set(first + k, T::narrow(scale * (code as f32 - offset)));
        }
    }
}
