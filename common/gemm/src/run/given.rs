//! Packing a weight that comes quantised.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use opwright_core::{Context, DType, Element, Result, Split, View, ViewMut, Work, ensure, with_element};
use opwright_simd::{Simd, Span, dispatch};

use super::packing::write_panels;
use super::panel_writer::{PanelWriter, Scales};
use super::permutation::Permutation;
use super::quantise::BLOCK;
use super::stored::{Lanes, Pairs, Stored};
use crate::blocks::formats::grouped::Entry;
use crate::format::PANEL;
use crate::fp8;
use crate::micro::chunks;
use crate::quant::{Coding, Quant};
use crate::quantisation::Quantisation;
use crate::shape::WeightShape;

/// The greatest magnitude of an `i32` zero point. Its difference from any code is then exact in `f32`.
const MOST_OFFSET: u32 = 1 << 23;

/// A weight that comes quantised.
#[derive(Clone, Copy)]
pub struct Codes<'a> {
    /// `[N, K]` or `[E, N, K]` of `i8`, or of `u8`, whose range starts at zero. Those of FP8 are its bits.
    pub codes: View<'a>,
    /// `[E, rows, groups]`, with one for each group along K. Either of the first two extents may be 1.
    pub scales: View<'a>,
    /// As `scales`. Without them, each is zero.
    pub offsets: Option<View<'a>>,
    /// The channels that share a row of scales.
    pub group_rows: usize,
    /// The order in which a permuted coding stores them.
    pub permutation: Option<Permutation<'a>>,
}

impl Codes<'_> {
    /// As [`Weight::pack`](super::Weight::pack). It fails, with nothing written, on a code that does not fit.
    pub fn pack(
        &self,
        quantisation: Quantisation,
        context: &Context,
        split: Split,
        out: &mut ViewMut,
    ) -> Result<()> {
        let coding = quantisation.coding();
        let shape = WeightShape::plain_layout("weight", &self.codes)?.packed(Some(coding));
        assert!(shape.blocks().is_some_and(|coding| coding.permuted) == self.permutation.is_some());
        let is_fp8 = quantisation.quant() == Quant::Fp8;
        // Unsigned codes are stored signed.
        let middle =
            if self.codes.dtype() == DType::U8 && !is_fp8 { 1 << (quantisation.bits() - 1) } else { 0 };
        if quantisation.bits() == 4 {
            self.check_nibbles(&shape, middle, context)?;
        }
        self.check_offsets()?;

        write_panels(&shape, context, split, out, |matrix, columns, to| {
            let writer = PanelWriter::new(coding, shape.inner, to);
            self.write_scales(&writer, quantisation, middle, matrix, columns.clone());
            let mut block = [[middle as i8; PANEL]; BLOCK];
            dispatch!(context.token(), |simd| for ks in chunks(0..shape.inner, BLOCK) {
                let block = &mut block[..ks.len()];
                self.load(simd, matrix, columns.clone(), ks.start, block);
                writer.write_codes(
                    ks.clone(),
                    #[inline(always)]
                    |k| {
                        let mut codes = [0; PANEL];
                        for (code, byte) in codes.iter_mut().zip(block[k]) {
                            *code = byte.wrapping_sub(middle as i8).into();
                        }
                        codes
                    },
                );
                // Kernels do not look for NaN among the codes.
                let is_nan = |byte: i8| fp8::is_nan(byte as u8);
                if is_fp8 && block.as_flattened().iter().fold(false, |any, &byte| any | is_nan(byte)) {
                    for (k, lanes) in ks.zip(&*block) {
                        (0..PANEL)
                            .filter(|&lane| is_nan(lanes[lane]))
                            .for_each(|lane| writer.spoil_scale(k, lane));
                    }
                }
            });
        })?;
        self.permutation.map_or(Ok(()), |permutation| permutation.write(&shape, out))
    }

    fn matrix(&self, index: usize) -> View<'_> {
        self.codes.matrix(&[index][..self.codes.rank() - 2])
    }

    fn check_nibbles(&self, shape: &WeightShape, middle: u8, context: &Context) -> Result<()> {
        let lowest = middle.wrapping_sub(8);
        let excess = |byte: u8| byte.wrapping_sub(lowest) & 0xf0;
        for index in 0..if self.codes.is_empty() { 0 } else { shape.groups } {
            let codes = self.matrix(index);
            let dense = [codes, codes.transpose(0, 1)?].into_iter().find(|codes| codes.has_dense_rows());
            let row_fits = |row: Span<u8>| row.iter().fold(0, |all, byte| all | excess(byte)) == 0;
            let all_fit = |codes: View| {
                let fit = AtomicBool::new(true);
                let split = Split::even(codes.rows(), Work::bytes(codes.len()), &context.hardware());
                context.for_each(split, |mut rows| {
                    fit.fetch_and(rows.all(|row| row_fits(codes.row(row))), Ordering::Relaxed);
                });
                fit.into_inner()
            };
            if dense.is_some_and(all_fit) {
                continue;
            }
            for (column, k) in
                (0..shape.columns).flat_map(|column| (0..shape.inner).map(move |k| (column, k)))
            {
                let byte = codes.get::<u8>(column, k);
                let code = if middle == 0 { i32::from(byte as i8) } else { byte.into() };
                let expected = || format!("codes of {} to {}", lowest as i8, middle + 7);
                let got = || format!("{code} in row {}, at {k}", index * shape.columns + column);
                ensure!(excess(byte) == 0, Value, "weight", expected(), got());
            }
        }
        Ok(())
    }

    fn check_offsets(&self) -> Result<()> {
        let Some(offsets) =
            self.offsets.filter(|offsets| offsets.dtype() == DType::I32 && !offsets.is_empty())
        else {
            return Ok(());
        };
        for (row, group) in
            (0..offsets.rows()).flat_map(|row| (0..offsets.width()).map(move |group| (row, group)))
        {
            let offset = offsets.get::<i32>(row, group);
            let expected = || format!("zero points within {MOST_OFFSET} of zero, one in each element");
            let got = || format!("{offset} in row {row}, at {group}");
            ensure!(offset.unsigned_abs() <= MOST_OFFSET, Value, "offsets", expected(), got());
        }
        Ok(())
    }

    fn write_scales(
        &self,
        writer: &PanelWriter,
        quantisation: Quantisation,
        middle: u8,
        matrix: usize,
        columns: Range<usize>,
    ) {
        let inner = self.codes.width();
        let size = quantisation.group.unwrap_or(inner);
        let &[matrices, rows, groups] = self.scales.shape() else { panic!("scales have three axes") };
        let mut lane_rows = [0; PANEL];
        for (row, column) in lane_rows.iter_mut().zip(columns.clone()) {
            *row = (column / self.group_rows).min(rows - 1);
        }
        let lane_rows = &lane_rows[..columns.len()];
        let lanes = |numbers: &View, group: usize| {
            let mut lanes = [0.0; PANEL];
            with_element!(numbers.dtype(), T => for (lane, &row) in lanes.iter_mut().zip(lane_rows) {
                *lane = Element::to_f64(numbers.get::<T>(row, group)) as f32;
            });
            lanes
        };

        let matrix = [matrix.min(matrices - 1)];
        let scales = self.scales.matrix(&matrix);
        let offsets = self.offsets.map(|offsets| offsets.matrix(&matrix));
        // Zero points move with the codes, unless the coding can say that those have moved.
        let is_shifted =
            matches!(quantisation.coding(), Coding::Blocks(coding) if coding.entry() == Some(Entry::Shifted));
        let moved = if is_shifted { 0.0 } else { f32::from(middle) };
        for group in 0..groups {
            let mut offset = offsets.as_ref().map_or([0.0; PANEL], |offsets| lanes(offsets, group));
            offset[..columns.len()].iter_mut().for_each(|offset| *offset -= moved);
            let ks = group * size..inner.min((group + 1) * size);
            writer.write_scales(ks, &Scales { scale: lanes(&scales, group), offset }, middle);
        }
    }

    /// Fills `to` with the bytes that are stored from `first` on. Lanes past `columns` are left alone.
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, matrix: usize, columns: Range<usize>, first: usize, to: &mut [Lanes]) {
        let codes = self.matrix(matrix);
        let order = self.permutation.map(|permutation| &permutation.of(matrix)[first..]);
        if let (Some(order), true) = (order, codes.has_dense_rows()) {
            for (lane, column) in columns.enumerate() {
                let row = codes.row::<i8>(column);
                to.iter_mut().zip(order).for_each(|(lanes, &k)| lanes[lane] = row.get(k as usize));
            }
            return;
        }
        let bytes = codes.transpose(0, 1).expect("a matrix has two axes");
        let mut stored = Stored { bytes, pairs: Pairs::None, first: [first, columns.start] };
        for (index, run) in to.chunks_mut(if order.is_some() { 1 } else { BLOCK }).enumerate() {
            stored.first[0] = order.map_or(first, |order| order[index] as usize);
            stored.read(simd, columns.len(), run);
        }
    }
}
