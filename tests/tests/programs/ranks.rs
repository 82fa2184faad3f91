//! Collectives in programs.

use opwright::DType::{F32, I32};
use opwright::{Bindings, Context, ErrorKind, Layout, Recorder, Tensor, embedding, matmul_all_reduce};
use opwright_tests::ranks::in_group;
use opwright_tests::{POOL, tensor};

use crate::decoder::eager;

#[test]
fn two_ranks_sum_and_a_run_that_fails_on_one_fails_on_both() {
    in_group(2, |group| {
        let cpu = Context::new(&*POOL).unwrap();
        let rank = group.rank();
        let table = tensor(F32, &[3, 1], [&[1.0, 2.0, 3.0], &[10.0, 20.0, 30.0]][rank]);
        let one = tensor(F32, &[1, 1], &[1.0]);
        let mut recorder = Recorder::new(&eager(&cpu, 3)).unwrap();
        let sums = [(); 2].map(|()| {
            let id = recorder.input(&Layout::new(I32, &[1]).unwrap()).unwrap();
            let row = embedding(id, &table).record(&mut recorder).unwrap();
            matmul_all_reduce(row, &one, &group).record(&mut recorder).unwrap()
        });
        let program = recorder.finish(&sums).unwrap();

        let run = |ids: [f64; 2], workspace: usize| {
            let ids = ids.map(|id| tensor(I32, &[1], &[id]));
            let mut sums = [(); 2].map(|()| Tensor::zeros(F32, &[1, 1]).unwrap());
            let bindings = Bindings {
                inputs: &ids.each_ref().map(Tensor::view),
                updated: &mut [],
                outputs: &mut sums.each_mut().map(Tensor::view_mut),
            };
            program.run(&cpu, bindings, &mut vec![0; workspace]).map(|()| sums.map(|sum| sum.to_f64()[0]))
        };
        let enough = program.workspace_size();
        assert_eq!(run([0.0, 1.0], enough).unwrap(), [11.0, 22.0]);

        // Rank 1 fails before any call, before the first collective, and between the two.
        for (ids, workspace, kind) in [
            ([0.0, 0.0], 0, ErrorKind::Memory),
            ([3.0, 0.0], enough, ErrorKind::Index),
            ([0.0, 3.0], enough, ErrorKind::Index),
        ] {
            if rank == 1 {
                assert_eq!(run(ids, workspace).unwrap_err().kind(), kind);
            } else {
                assert_eq!(run([0.0, 0.0], enough).unwrap_err().kind(), ErrorKind::Communication);
            }
            assert_eq!(run([2.0, 1.0], enough).unwrap(), [33.0, 22.0]);
        }
        // Both fail, at different calls.
        assert!(run([[0.0, 3.0], [3.0, 0.0]][rank], enough).is_err());
        assert_eq!(run([1.0, 2.0], enough).unwrap(), [22.0, 33.0]);
    });
}
