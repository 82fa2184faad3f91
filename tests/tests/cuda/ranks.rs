//! The collective products on several ranks. NCCL takes one rank for each GPU, so on hardware there is one.

use std::sync::Mutex;

use opwright::DType::Bf16;
use opwright::cuda::Stream;
use opwright::{
    Draw, all_gather_matmul, context, matmul_all_reduce, matmul_all_reduce_add_rms_norm,
    matmul_reduce_scatter,
};
use opwright_tests::assert_close;
use opwright_tests::ranks::in_group;

use crate::{gpu, is_emulated, run_on};

/// The emulator counts the communicators of the whole process, so tests that make some take turns.
pub static TURN: Mutex<()> = Mutex::new(());

#[test]
fn every_rank_gets_what_the_cpu_gives_it() {
    let _turn = TURN.lock();
    let (card, cpu) = (gpu().card(), &context().unwrap());
    // The last has rows enough to be cut into chunks. Small integers make every sum exact.
    for (ranks, rows) in
        [(1, 5), (2, 2), (3, 6), (3, 384)].into_iter().filter(|&(ranks, _)| ranks == 1 || is_emulated())
    {
        in_group(ranks, |group| {
            let (stream, draw) = (&Stream::on(card).unwrap(), &mut Draw::new(Bf16, group.rank() as u64));
            let [x, weight, bias, residual] =
                [&[rows, 8][..], &[7, 8], &[7], &[rows, 7]].map(|shape| draw.integers(Bf16, shape, -2..3));
            macro_rules! alike {
                ($call:expr) => {
                    for (got, expected) in
                        run_on(stream, $call).unwrap().iter().zip($call.run_all(cpu).unwrap())
                    {
                        assert_close(got, &expected.to_f64(), 0.0);
                    }
                };
            }
            alike!(matmul_all_reduce(&x, &weight, &group).bias(&bias));
            alike!(matmul_all_reduce(x.view().slice(0, 0..1).unwrap(), &weight, &group));
            alike!(matmul_reduce_scatter(&x, &weight, &group).bias(&bias));
            alike!(
                all_gather_matmul(x.view().slice(0, 0..rows / ranks).unwrap(), &weight, &group).bias(&bias)
            );
            let norm = || matmul_all_reduce_add_rms_norm(&x, &weight, &group, &residual, &bias);
            assert_eq!(run_on(stream, norm()).unwrap()[1].to_f64(), norm().run(cpu).unwrap().1.to_f64());
        });
    }
}
