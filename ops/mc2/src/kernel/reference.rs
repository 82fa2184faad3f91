//! The formulas in plain `f64`. A reference sees one rank's arguments, so these are for a group of one.

use opwright_core::DType;
use opwright_core::reference::{Array, Expected, indices};
use opwright_gemm::reference::product;

use crate::{
    AllGather, AllGatherMatmul, AllReduce, AllToAll, Barrier, MatmulAllReduce, MatmulAllReduceAddRmsNorm,
    MatmulReduceScatter, MoeCombine, MoeDispatch, ReduceScatter,
};

/// On one rank, each plain collective gives x back.
fn unchanged(x: &Array) -> [Vec<Expected>; 1] {
    [x.data.iter().copied().map(Expected::exact).collect()]
}

pub(crate) fn barrier(_: &Barrier<&Array>) -> [Vec<Expected>; 0] {
    []
}

pub(crate) fn plain_all_reduce(args: &AllReduce<&Array>) -> [Vec<Expected>; 1] {
    unchanged(args.x)
}

pub(crate) fn plain_all_gather(args: &AllGather<&Array>) -> [Vec<Expected>; 1] {
    unchanged(args.x)
}

pub(crate) fn plain_reduce_scatter(args: &ReduceScatter<&Array>) -> [Vec<Expected>; 1] {
    unchanged(args.x)
}

pub(crate) fn all_to_all(args: &AllToAll<&Array>) -> [Vec<Expected>; 1] {
    unchanged(args.x)
}

fn linear(x: &Array, weight: &Array, bias: Option<&Array>) -> [Vec<Expected>; 1] {
    [x.rows().flat_map(|row| product(row, weight, 0, bias)).collect()]
}

pub(crate) fn all_reduce(args: &MatmulAllReduce<&Array>) -> [Vec<Expected>; 1] {
    linear(args.x, args.weight, args.bias)
}

pub(crate) fn all_gather(args: &AllGatherMatmul<&Array>) -> [Vec<Expected>; 1] {
    linear(args.x, args.weight, args.bias)
}

pub(crate) fn reduce_scatter(args: &MatmulReduceScatter<&Array>) -> [Vec<Expected>; 1] {
    linear(args.x, args.weight, args.bias)
}

pub(crate) fn all_reduce_norm(args: &MatmulAllReduceAddRmsNorm<&Array>) -> [Vec<Expected>; 2] {
    let (dtype, mut normed, mut summed) = (args.x.dtype, Vec::new(), Vec::new());
    for (row, residual) in args.x.rows().zip(args.residual.rows()) {
        let products = product(row, args.weight, 0, args.bias).into_iter().zip(residual);
        let sums: Vec<_> = products
            .map(|(product, &residual)| Expected::sum([product.rounded(dtype), residual.into()]))
            .collect();
        let squares = Expected::sum(sums.iter().map(|sum| sum.rounded(dtype).times(sum.rounded(dtype))));
        let scale =
            |squares: f64| (squares.clamp(0.0, f64::INFINITY) / sums.len() as f64 + args.eps).sqrt().recip();
        // The scale is steepest towards smaller sums. A few roundings of f32 follow it.
        let exact = Expected {
            value: scale(squares.value),
            slack: scale(squares.value - squares.slack) - scale(squares.value),
        };
        let scale = (0..6).fold(exact, |scale, _| scale.rounded(DType::F32));
        normed.extend(
            sums.iter()
                .zip(&args.norm_weight.data)
                .map(|(sum, &weight)| sum.rounded(dtype).times(scale).times(weight)),
        );
        summed.extend(sums);
    }
    [normed, summed]
}

pub(crate) fn dispatch(
    MoeDispatch { x, ids, experts, capacity, .. }: &MoeDispatch<&Array>,
) -> [Vec<Expected>; 3] {
    let mut order: Vec<_> = (0..ids.data.len()).filter(|&slot| ids.data[slot] >= 0.0).collect();
    order.sort_by_key(|&slot| ids.data[slot] as usize);
    let mut rows: Vec<f64> = order.iter().flat_map(|slot| x.row(slot / ids.width())).copied().collect();
    rows.resize(capacity.unwrap_or(ids.data.len()) * x.width(), 0.0);
    let end = |expert: usize| order.iter().filter(|&&slot| ids.data[slot] <= expert as f64).count() as f64;
    let ends: Vec<_> = (0..*experts).map(end).collect();
    let place = |slot| order.iter().position(|&sent| sent == slot).map_or(-1.0, |row| row as f64);
    let header = [1.0, 1.0, 0.0, ids.shape[0] as f64, ids.width() as f64];
    let handle = header.into_iter().chain(ends.clone()).chain((0..ids.data.len()).map(place)).collect();
    [rows, ends, handle].map(|values| values.into_iter().map(Expected::exact).collect())
}

pub(crate) fn combine(MoeCombine { rows, handle, weights, .. }: &MoeCombine<&Array>) -> [Vec<Expected>; 1] {
    let places = &handle.data[handle.data.len() - weights.data.len()..];
    let element = |index: Vec<usize>| {
        let slots = places[index[0] * weights.width()..].iter().zip(weights.row(index[0]));
        Expected::sum(
            slots
                .filter(|(row, _)| **row >= 0.0)
                .map(|(&row, weight)| weight * rows.row(row as usize)[index[1]]),
        )
    };
    [indices(&[weights.shape[0], rows.width()]).map(element).collect()]
}
