use opwright_core::reference::{Array, Clamp, Expected};
use opwright_gemm::reference::Network;

use crate::FusedMoe;
use crate::host::fused_moe::Projections;

pub(crate) fn fused_moe(args: &FusedMoe<&Array>) -> [Vec<Expected>; 1] {
    const CHECKED: &str = "infer has checked the arrangement";
    let FusedMoe { x, ids, weights, activation, limit, up_offset, alpha, .. } = *args;
    let clamp = Clamp { limit, up_offset, alpha };
    let network = |Projections { up, down }, up_bias, down_bias| Network {
        up,
        up_bias,
        down,
        down_bias,
        activation,
        clamp,
    };
    let routed =
        network(args.routed(|_, weight| Ok(weight)).expect(CHECKED), args.gate_up_bias, args.down_bias);
    let shared =
        args.shared(|_, weight| Ok(weight)).expect(CHECKED).map(|shared| network(shared, None, None));
    let local_experts = args.down.shape[0] as f64;

    let token = |(token, row): (usize, &[f64])| {
        let local_ids = ids.row(token).iter().map(|id| id - args.first_expert as f64);
        let slots = local_ids.zip(weights.row(token)).filter(|(id, _)| (0.0..local_experts).contains(id));
        let mut results: Vec<_> =
            slots.map(|(id, &weight)| (routed.apply(row, x.dtype, id as usize), weight)).collect();
        let shared_weight = args.shared_weights.map_or(1.0, |weights| weights.data[token]);
        results.extend(shared.map(|shared| (shared.apply(row, x.dtype, 0), shared_weight)));
        (0..row.len()).map(move |column| {
            Expected::sum(results.iter().map(|(result, weight)| result[column].times(*weight)))
        })
    };
    [x.rows().enumerate().flat_map(token).collect()]
}
