//! `route`, `permute` and `unpermute` on inputs that have broken other libraries, and on bad ones.

use memmap2::MmapOptions;
use opwright::DType::{Bf16, F32, I32, I64};
use opwright::{
    Error, ErrorKind, Layout, Scoring, Tensor, View, ViewMut, Workspace, context, permute, route, unpermute,
};
use opwright_tests::{assert_close, everywhere, tensor};

#[test]
fn ties_go_to_the_lower_index() {
    everywhere(|cpu, dtype| {
        let (_, ids) = route(&tensor(dtype, &[1, 5], &[1.0, 5.0, 5.0, 0.0, 5.0]), 2).run(cpu).unwrap();
        assert_eq!(ids.to_f64(), [1.0, 2.0]);
        for experts in [8, 17, 384] {
            let (equal, bias) = (tensor(dtype, &[19, experts], &[0.25]), tensor(F32, &[experts], &[1.0]));
            for call in [route(&equal, 8), route(&equal, 8).bias(&bias)] {
                let (weights, ids) = call.run(cpu).unwrap();
                assert_eq!(ids.as_slice::<i32>().unwrap(), [0, 1, 2, 3, 4, 5, 6, 7].repeat(19));
                assert_close(&weights, &[1.0 / experts as f64; 19 * 8], 1e-8);
            }
        }
    });
}

#[test]
fn tokens_without_finite_logits_get_distinct_experts_and_disturb_no_other() {
    let ordinary = [0.5, -1.0, 3.0, 2.0, 0.0, 2.5, -4.0, 1.0];
    everywhere(|cpu, dtype| {
        let rows = [[f64::NAN; 8], [f64::NEG_INFINITY; 8], [f64::INFINITY; 8], ordinary];
        let (logits, bias) = (tensor(dtype, &[4, 8], &rows.concat()), tensor(F32, &[8], &[0.0, 0.125]));
        for (&scoring, biased) in Scoring::ALL.iter().flat_map(|scoring| [(scoring, false), (scoring, true)])
        {
            let run = |logits: View| {
                let call = route(logits, 4).scoring(scoring).groups(4).keep_groups(2).renormalize(true);
                if biased { call.bias(&bias) } else { call }.run(cpu).unwrap()
            };
            let ((weights, ids), alone) = (run(logits.view()), run(logits.view().slice(0, 3..4).unwrap()));
            for chosen in ids.as_slice::<i32>().unwrap().chunks(4) {
                assert_eq!((0..8).filter(|id| chosen.contains(id)).count(), 4, "{chosen:?}");
            }
            assert_eq!(weights.to_f64()[12..], alone.0.to_f64());
            assert_eq!(ids.to_f64()[12..], alone.1.to_f64());
            assert_eq!(permute(&logits, &ids, 8).run(cpu).unwrap().2.to_f64()[7], 16.0);
        }
    });
}

#[test]
fn a_bias_steers_the_choice_of_groups_and_experts_but_not_the_weights() {
    everywhere(|cpu, dtype| {
        // Group 0 has the best expert, and group 1 the best two.
        let (logits, bias) = (tensor(dtype, &[4], &[0.0]), tensor(dtype, &[4], &[1.0, -1.0, 0.25, 0.5]));
        let call = route(&logits, 2).scoring(Scoring::Sigmoid).bias(&bias).groups(2).scale(3.0);
        let (weights, ids) = call.run(cpu).unwrap();
        assert_eq!((weights.to_f64(), ids.to_f64()), (vec![1.5, 1.5], vec![3.0, 2.0]));

        let (_, ids) = route(&bias, 2).groups(2).run(cpu).unwrap();
        assert_eq!(ids.to_f64(), [0.0, 1.0]);
    });
}

#[test]
fn empty_slots_get_no_row_and_add_nothing() {
    everywhere(|cpu, dtype| {
        for index in [I32, I64] {
            let given = [0.0, -1.0, -1.0, -1.0, 3.0, 0.0];
            let (x, ids) = (tensor(dtype, &[3, 1], &[10.0, 11.0, 12.0]), tensor(index, &[3, 2], &given));
            let (rows, slots, ends) = permute(&x, &ids, 4).run(cpu).unwrap();
            assert_eq!(ends.to_f64(), [2.0, 2.0, 2.0, 3.0]);
            assert_eq!(rows.to_f64(), [10.0, 12.0, 12.0, 0.0, 0.0, 0.0]);
            assert_eq!(slots.to_f64(), [0.0, -1.0, -1.0, -1.0, 2.0, 1.0]);
            assert_eq!(ids.to_f64(), given);

            let weights = tensor(F32, &[3, 2], &[1.0, f64::NAN, f64::NAN, f64::INFINITY, 1.0, 1.0]);
            assert_eq!(
                unpermute(&rows, &slots).weights(&weights).run(cpu).unwrap().to_f64(),
                [10.0, 0.0, 24.0]
            );
        }
    });
}

#[test]
fn unpermute_sums_in_f32() {
    everywhere(|cpu, dtype| {
        for large in 0..5 {
            let rows =
                Tensor::from_fn(dtype, &[5, 67], |i| if i / 67 == large { 256.0 } else { 1.0 }).unwrap();
            let slots = tensor(I32, &[1, 5], &[0.0, 1.0, 2.0, 3.0, 4.0]);
            let out = unpermute(&rows, &slots).weights(&tensor(dtype, &[1, 5], &[1.0])).run(cpu).unwrap();
            assert_eq!(out.to_f64(), [260.0; 67]);
        }
    });
}

#[test]
fn unpermute_reaches_rows_beyond_two_billion_elements() {
    // Only the pages that are touched exist, so these 5 GiB cost a few megabytes.
    let (tokens, k, hidden) = (65536, 10, 4096);
    let layout = Layout::new(Bf16, &[tokens * k, hidden]).unwrap();
    let mut memory = MmapOptions::new().len(layout.bytes()).no_reserve_swap().map_anon().unwrap();
    let mut rows = ViewMut::from_bytes(&mut memory, layout).unwrap();
    let mut last = rows.reborrow().slice(0, (tokens - 1) * k..tokens * k).unwrap();
    last.copy_from(tensor(Bf16, &[k, hidden], &[1.0]).view()).unwrap();

    let picked = [0, 52428, 52429, tokens - 1];
    let slots = Tensor::from_fn(I32, &[4, k], |i| (picked[i / k] * k + i % k) as f64).unwrap();
    let out = unpermute(rows, &slots).run(&context().unwrap()).unwrap().to_f64();
    assert_eq!(out, [vec![0.0; 3 * hidden], vec![10.0; hidden]].concat());
}

#[test]
fn no_tokens_need_no_memory() {
    let cpu = context().unwrap();
    // SAFETY: the tensors have no elements.
    let null =
        |dtype, width| unsafe { View::from_raw(std::ptr::null(), Layout::new(dtype, &[0, width]).unwrap()) };
    assert_eq!(route(null(F32, 8), 2).run(&cpu).unwrap().1.shape(), [0, 2]);
    let (rows, slots, ends) = permute(null(Bf16, 5), null(I64, 2), 3).run(&cpu).unwrap();
    assert_eq!((rows.shape(), ends.to_f64()), (&[0, 5][..], vec![0.0; 3]));
    assert_eq!(unpermute(null(Bf16, 5), &slots).run(&cpu).unwrap().shape(), [0, 5]);
}

#[test]
fn a_bad_index_is_named_before_anything_is_written() {
    let (cpu, x) = (context().unwrap(), tensor(F32, &[3, 2], &[1.0]));
    // The last would pass for 1 if it were cut to 32 bits.
    for bad in [3i64, -2, i64::MIN, (1 << 32) + 1] {
        let indices = Tensor::from_slice(&[0, 1, 2, 0, 1, bad], &[3, 2]).unwrap();
        let mut outputs = [(F32, &[6, 2][..]), (I32, &[3, 2]), (I32, &[3]), (F32, &[3, 2])]
            .map(|(dtype, shape)| tensor(dtype, shape, &[7.0]));
        let [rows, slots, ends, out] = outputs.each_mut().map(Tensor::view_mut);

        let error =
            permute(&x, &indices, 3).run_into(&cpu, [rows, slots, ends], &mut Workspace::new()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Index);
        assert_eq!(
            error.to_string(),
            format!("permute: ids: expected an expert below 3, or -1, got {bad} at [2, 1]")
        );
        let error = unpermute(&x, &indices).run_into(&cpu, [out], &mut Workspace::new()).unwrap_err();
        assert_eq!(
            error.to_string(),
            format!("unpermute: slots: expected a row below 3, or -1, got {bad} at [2, 1]")
        );
        assert!(outputs.iter().flat_map(Tensor::to_f64).all(|value| value == 7.0));
    }
}

#[test]
fn bad_arguments_are_named() {
    let cpu = context().unwrap();
    let (x, ids) = (tensor(F32, &[3, 8], &[1.0]), tensor(I32, &[3, 2], &[0.0]));
    let (short, half) = (tensor(I32, &[2, 2], &[0.0]), tensor(Bf16, &[3, 2], &[1.0]));
    let errors: [(Option<Error>, &str, ErrorKind); 13] = [
        (route(&x, 0).run(&cpu).err(), "k", ErrorKind::Value),
        (route(&x, 9).run(&cpu).err(), "k", ErrorKind::Value),
        (route(&x, 3).groups(4).run(&cpu).err(), "k", ErrorKind::Value),
        (route(&x, 1).groups(3).run(&cpu).err(), "groups", ErrorKind::Value),
        (route(&x, 1).groups(0).run(&cpu).err(), "groups", ErrorKind::Value),
        (route(&x, 1).keep_groups(2).run(&cpu).err(), "keep_groups", ErrorKind::Value),
        (route(&x, 1).bias(&x).run(&cpu).err(), "bias", ErrorKind::Shape),
        (route(&ids, 1).run(&cpu).err(), "logits", ErrorKind::Type),
        (permute(&x, &short, 4).run(&cpu).err(), "ids", ErrorKind::Shape),
        (permute(&x, &half, 4).run(&cpu).err(), "ids", ErrorKind::Type),
        (permute(&x, &ids, 1 << 40).run(&cpu).err(), "experts", ErrorKind::Value),
        (unpermute(&x, &ids).weights(&x).run(&cpu).err(), "weights", ErrorKind::Shape),
        (unpermute(&x, &ids).weights(&half).run(&cpu).err(), "weights", ErrorKind::Type),
    ];
    for (error, argument, kind) in errors {
        let error = error.expect(argument);
        assert_eq!((error.argument(), error.kind()), (argument, kind), "{error}");
    }
}
