//! A row's result has the same bits in any batch, on any number of threads and with any cache.

use std::ops::Range;

use opwright::DType::{Bf16, F16, F32, I32};
use opwright::check::Format;
use opwright::{
    BlockFormat, Call, Context, DType, Draw, Hardware, Phase, Plan, Quant, Tensor, View, ffn, fused_moe,
    gated_ffn, grouped_linear, linear,
};

use crate::{contexts, depth_above, formats, random_weight};

/// The threads, and the bytes of cache for each.
const MACHINES: [(usize, usize); 3] = [(1, 1 << 20), (3, 16 << 10), (7, 200 << 10)];
const EXPERTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operator {
    Linear,
    Grouped,
    Ffn,
    GatedFfn,
    Moe,
}

/// An operator's arguments, of which any range of rows can be run.
struct Layer {
    operator: Operator,
    x: Tensor,
    /// The only weight, or the one up and the one down.
    weights: Vec<Tensor>,
    ids: Tensor,
    shares: Tensor,
}

impl Layer {
    /// `hidden` is N, or the width of a hidden row. The rows repeat after a prime number, as drawing them is slow.
    fn new(
        operator: Operator,
        [up, down]: [Format; 2],
        dtype: DType,
        [rows, inner, hidden]: [usize; 3],
    ) -> Self {
        let draw = &mut Draw::new(dtype, 1);
        let period = draw.floats(&[rows.min(61), inner]);
        let mut x = Tensor::zeros(dtype, &[rows, inner]).unwrap();
        for part in x.as_bytes_mut().chunks_mut(period.bytes()) {
            part.copy_from_slice(&period.as_bytes()[..part.len()]);
        }
        let shapes = match operator {
            Operator::Linear => vec![vec![hidden, inner]],
            Operator::Grouped => vec![vec![EXPERTS, hidden, inner]],
            Operator::Ffn => vec![vec![hidden, inner], vec![19, hidden]],
            Operator::GatedFfn => vec![vec![2 * hidden, inner], vec![19, hidden]],
            Operator::Moe => vec![vec![EXPERTS, 2 * hidden, inner], vec![EXPERTS, inner, hidden]],
        };
        let weights =
            shapes.iter().zip([up, down]).map(|(shape, format)| random_weight(format, shape)).collect();
        let ids = draw.integers(I32, &[rows, 2], -1..EXPERTS as i64);
        Self { operator, x, weights, ids, shares: draw.floats(&[rows, 2]) }
    }

    fn run(&self, cpu: &Context, rows: Range<usize>, machine: (usize, usize)) -> (Plan, Tensor) {
        let [x, ids, shares] =
            [&self.x, &self.ids, &self.shares].map(|all| all.view().slice(0, rows.clone()).unwrap());
        let ends = [2, self.x.rows() / 3, self.x.rows()];
        let ends = ends.map(|end| (end.clamp(rows.start, rows.end) - rows.start) as i32);
        let [first, last] = [&self.weights[0], &self.weights[self.weights.len() - 1]];
        match self.operator {
            Operator::Linear => run(cpu, linear(x, first), machine),
            Operator::Grouped => {
                run(cpu, grouped_linear(x, first, View::new(&ends, &[EXPERTS]).unwrap()), machine)
            }
            Operator::Ffn => run(cpu, ffn(x, first, last), machine),
            Operator::GatedFfn => run(cpu, gated_ffn(x, first, last), machine),
            Operator::Moe => run(cpu, fused_moe(x, first, last, ids, shares), machine),
        }
    }

    /// Compares each batch, on one machine after another, with all the rows. Returns the plan for those.
    fn assert_invariant(&self, cpu: &Context, batches: &[Range<usize>], what: &str) -> Plan {
        let (plan, whole) = self.run(cpu, 0..self.x.rows(), MACHINES[0]);
        let first = whole.view().slice(0, 0..20).unwrap().to_f64();
        assert!(first.iter().all(|sum| sum.is_finite()) && first.iter().any(|&sum| sum != 0.0), "{what}");
        let row_bytes = whole.bytes() / whole.rows();
        for (rows, machine) in batches.iter().zip(MACHINES.into_iter().cycle().skip(1)) {
            assert!(
                self.run(cpu, rows.clone(), machine).1.as_bytes()
                    == &whole.as_bytes()[rows.start * row_bytes..rows.end * row_bytes],
                "{:?} with {what} on {}: rows {rows:?} on {machine:?}",
                self.operator,
                cpu.token().isa()
            );
        }
        plan
    }
}

fn run<'a>(cpu: &Context, call: impl Call<'a>, (threads, cache): (usize, usize)) -> (Plan, Tensor) {
    let mut hardware = Hardware::new(cpu.token().isa(), threads);
    hardware.cache = cache;
    hardware.grain = 1;
    let definition = call.definition();
    let with = |args: &[_]| {
        let plan = Plan::for_views(definition, args, None, &hardware).unwrap();
        let mut out = plan.allocate_outputs().unwrap().remove(0);
        plan.run_values(cpu, args, &mut [out.view_mut()], &mut vec![0xff; plan.workspace_size()]).unwrap();
        (plan, out)
    };
    // SAFETY: no argument is updated in place.
    unsafe { call.with_values(with) }
}

/// Around the heights of tiles and the changes of route, and at other places in a tile than among all the rows.
const BATCHES: [Range<usize>; 9] = [3..36, 0..1, 5..7, 1..4, 9..13, 2..7, 30..37, 7..20, 11..28];

#[test]
fn every_format_gives_a_row_the_same_bits_in_any_batch() {
    for (format, dtype) in formats().into_iter().zip([F32, F32, Bf16, F32, F16].into_iter().cycle()) {
        let layer = Layer::new(Operator::Linear, [format; 2], dtype, [50, depth_above(512, format), 35]);
        contexts().for_each(|cpu| _ = layer.assert_invariant(&cpu, &BATCHES, &format.to_string()));
    }
}

#[test]
fn so_does_every_operator() {
    let blocks = Format::Blocks;
    // With the last two, a gate's half of the stacked weight ends inside a panel.
    for (formats, hidden) in [
        ([blocks(BlockFormat::Q4K), blocks(BlockFormat::Q5_1)], 32),
        ([blocks(BlockFormat::Iq4Xs), blocks(BlockFormat::Q8_0)], 160),
        ([blocks(BlockFormat::Mxfp4), Format::Mode(Quant::W4a8, None)], 19),
        ([blocks(BlockFormat::Q6K), Format::Mode(Quant::W8a8, Some(32))], 7),
    ] {
        for operator in [Operator::Grouped, Operator::Ffn, Operator::GatedFfn, Operator::Moe] {
            let layer = Layer::new(operator, formats, F32, [70, depth_above(256, formats[0]), hidden]);
            contexts().for_each(|cpu| _ = layer.assert_invariant(&cpu, &BATCHES, &format!("{formats:?}")));
        }
    }
}

#[test]
fn thousands_of_rows_have_the_bits_of_one() {
    let format = Format::Blocks(BlockFormat::Q4_1);
    let layer = Layer::new(Operator::Linear, [format; 2], F32, [3000, 288, 17]);
    for cpu in contexts() {
        layer.assert_invariant(&cpu, &[1000..1600, 2999..3000, 1234..1235], "q4_1");
    }
}

#[test]
fn so_do_several_blocks_of_rows() {
    let cpu = opwright::context().unwrap();
    let formats = [Format::Blocks(BlockFormat::Q4K), Format::Mode(Quant::W4a8, None)];
    for operator in [Operator::Linear, Operator::Grouped, Operator::GatedFfn, Operator::Moe] {
        let layer = Layer::new(operator, formats, F32, [2100, 4096, 3]);
        let plan = layer.assert_invariant(&cpu, &[1030..1070, 2099..2100, 0..1], "several blocks");
        let is_blocked = |phase: &Phase| phase.blocks.iter().any(|&(name, _)| name == "row_blocks");
        assert!(plan.phases().iter().any(is_blocked), "{plan}");
    }
}
