use opwright_core::reference::{Array, Expected};
use opwright_gemm::reference::activate;

use crate::CausalConv;

pub(crate) fn run(args: &CausalConv<&Array>) -> [Vec<Expected>; 2] {
    let history = args.states.width();
    super::for_each_token(args.batch(), args.states, args.x, |token, state| {
        let convolve = |(channel, &x): (usize, &f64)| {
            let state = &mut state[channel * history..][..history];
            let inputs = [state, &[Expected::exact(x)][..]].concat();
            state.copy_from_slice(&inputs[1..]);
            let newest_first = inputs.iter().rev().zip(args.weight.row(channel).iter().rev());
            let products = newest_first.map(|(input, &weight)| input.times(weight));
            let sum = Expected::sum(products.chain(args.bias.map(|bias| bias.data[channel].into())));
            args.activation.map_or(sum, |activation| activate(activation, sum))
        };
        args.x.row(token).iter().enumerate().map(convolve).collect()
    })
}
