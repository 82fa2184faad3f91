//! The collective products on several ranks. NCCL takes one rank for each GPU, so on hardware there is one.

use opwright::DType::Bf16;
use opwright::cuda::Stream;
use opwright::{
    Call, Draw, ErrorKind, Result, Tensor, all_gather_matmul, context, matmul_all_reduce,
    matmul_all_reduce_add_rms_norm, matmul_reduce_scatter,
};
use opwright_tests::assert_close;
use opwright_tests::ranks::in_group;

use crate::{gpu, is_emulated};

fn on<'a>(stream: &Stream, call: impl Call<'a>) -> Result<Vec<Tensor>> {
    let definition = call.definition();
    // SAFETY: the views go to this one call.
    unsafe { call.with_values(|args| stream.call_with_copies(definition, args)) }
}

#[test]
fn every_rank_gets_what_the_cpu_gives_it() {
    let held = gpu();
    let (card, cpu) = (held.card(), &context().unwrap());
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
                    for (got, expected) in on(stream, $call).unwrap().iter().zip($call.run_all(cpu).unwrap())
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
            assert_eq!(on(stream, norm()).unwrap()[1].to_f64(), norm().run(cpu).unwrap().1.to_f64());
        });
    }
}

/// It needs two ranks, so `scripts/gpu.sh` leaves it out.
#[test]
fn ranks_that_disagree_get_an_error_before_anything_is_sent() {
    let held = gpu();
    let card = held.card();
    for error in in_group(2, |group| {
        let x = Tensor::zeros(Bf16, &[1 + group.rank(), 8]).unwrap();
        on(&Stream::on(card).unwrap(), matmul_all_reduce(&x, &x, &group)).unwrap_err()
    }) {
        assert!(error.kind() != ErrorKind::Device && error.to_string().contains("bf16[2, 2]"), "{error}");
    }
}
