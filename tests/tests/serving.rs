//! Paged and packed attention on inputs that have broken other libraries, and on bad ones.

use opwright::DType::{F32, I8, I32, I64};
use opwright::{
    Draw, ErrorKind, Tensor, View, attention, context, paged_attention, varlen_attention, write_cache,
};
use opwright_tests::{assert_close, everywhere, tensor};

const NAN: f64 = f64::NAN;

fn numbers(shape: &[usize], values: impl IntoIterator<Item = usize>) -> Tensor {
    tensor(I32, shape, &values.into_iter().map(|value| value as f64).collect::<Vec<_>>())
}

#[test]
fn slots_outside_a_sequence_may_hold_nan() {
    everywhere(|cpu, dtype| {
        for heads in [1, 20] {
            let live = |i: usize| matches!(i / 16, 80..96 | 32);
            let cache = Tensor::from_fn(dtype, &[6, 16, 1, 16], |i| if live(i) { 1.0 } else { NAN }).unwrap();
            let (q, table) =
                (tensor(dtype, &[1, heads, 16], &[0.0]), tensor(I64, &[1, 3], &[5.0, 2.0, -7.0]));
            let out = paged_attention(&q, &cache, &cache, &table, &numbers(&[1], [17])).run(cpu).unwrap();
            assert_close(&out, &vec![1.0; heads * 16], 1e-6);
        }
    });
}

#[test]
fn cache_rows_need_no_alignment_and_leave_their_neighbours_alone() {
    everywhere(|cpu, dtype| {
        let first =
            |value: f64| Tensor::from_fn(dtype, &[3, 1, 46], |i| if i < 46 { value } else { 0.0 }).unwrap();
        let [mut keys, mut values] = [(); 2].map(|()| tensor(dtype, &[3, 3, 1, 46], &[NAN]));
        write_cache(&first(0.25), &first(1.0), &mut keys, &mut values, &tensor(I32, &[3], &[3.0, -1.0, 4.0]))
            .run(cpu)
            .unwrap();
        for cache in [&keys, &values] {
            assert!(
                cache.to_f64().iter().enumerate().all(|(i, value)| value.is_nan() != matches!(i / 46, 3 | 4))
            );
        }
        let (q, table) = (tensor(dtype, &[1, 1, 46], &[1.0]), numbers(&[1, 1], [1]));
        assert_close(
            &paged_attention(&q, &keys, &values, &table, &numbers(&[1], [2])).run(cpu).unwrap(),
            &[0.845; 46],
            1e-4,
        );
    });
}

#[test]
fn a_decoded_sequence_has_the_same_bits_in_any_batch_and_any_pages() {
    everywhere(|cpu, dtype| {
        let mut draw = Draw::new(dtype, 2);
        let (q, keys) = (draw.floats(&[64, 4, 16]), draw.floats(&[4096, 2, 16]));
        let dense = keys.view().reshape(&[1, 4096, 2, 16]).unwrap().transpose(1, 2).unwrap();
        let query = q.view().slice(0, 0..1).unwrap();
        let alone = attention(query.reshape(&[1, 4, 1, 16]).unwrap(), dense, dense).run(cpu).unwrap();

        for (batch, page) in [(1, 16), (2, 1), (8, 7), (64, 256)] {
            let order = draw.permutation(4096usize.div_ceil(page));
            let slots = numbers(&[4096], (0..4096).map(|key| order[key / page] * page + key % page));
            let [mut k, mut v] = [(); 2].map(|()| tensor(dtype, &[order.len(), page, 2, 16], &[NAN]));
            write_cache(&keys, &keys, &mut k, &mut v, &slots).run(cpu).unwrap();
            let (table, lengths) = (
                numbers(&[batch, order.len()], order.clone()),
                numbers(&[batch], (0..batch).map(|i| 4096 - 65 * i)),
            );
            let out = paged_attention(q.view().slice(0, 0..batch).unwrap(), &k, &v, &table, &lengths)
                .run(cpu)
                .unwrap();
            assert_eq!(
                &out.as_bytes()[..alone.bytes()],
                alone.as_bytes(),
                "{batch} sequences in pages of {page}"
            );
        }
        let packed = varlen_attention(query, &keys, &keys, &numbers(&[1], [1]), &numbers(&[1], [4096]))
            .run(cpu)
            .unwrap();
        assert_eq!(packed.as_bytes(), alone.as_bytes());
    });
}

#[test]
fn latent_attention_reads_values_from_the_keys() {
    everywhere(|cpu, dtype| {
        let mut draw = Draw::new(dtype, 4);
        let (q, cache) = (draw.floats(&[1, 16, 576]), draw.floats(&[3, 16, 1, 576]));
        let (table, lengths, values) =
            (numbers(&[1, 3], [2, 0, 1]), numbers(&[1], [41]), cache.view().slice(3, 0..512).unwrap());
        let attend = |values: View| paged_attention(&q, &cache, values, &table, &lengths).run(cpu).unwrap();
        assert_eq!(attend(values).as_bytes(), attend(values.to_tensor().unwrap().view()).as_bytes());
    });
}

#[test]
fn a_batch_may_pass_65535() {
    let (cpu, count) = (context().unwrap(), 65_537);
    let v = Tensor::from_fn(F32, &[count, 1, 8], |i| (i / 8 % 251) as f64).unwrap();
    let (cache, ends) = (v.view().reshape(&[count, 1, 1, 8]).unwrap(), numbers(&[count], 1..=count));
    let paged =
        paged_attention(&v, cache, cache, &numbers(&[count, 1], 0..count), &numbers(&[count], [1])).run(&cpu);
    for out in [paged, varlen_attention(&v, &v, &v, &ends, &ends).run(&cpu)] {
        assert_eq!(out.unwrap().as_bytes(), v.as_bytes());
    }
}

#[test]
fn bad_indices_are_named_and_nothing_is_written() {
    let (cpu, q, cache) =
        (context().unwrap(), tensor(F32, &[2, 1, 4], &[1.0]), tensor(F32, &[3, 2, 1, 4], &[0.0]));
    let (two, table, codes) = (
        |a, b| tensor(I64, &[2], &[a, b]),
        numbers(&[2, 2], [0, 1, 2, 3]),
        tensor(I8, &[3, 2, 1, 4], &[0.0]),
    );
    let paged = |lengths| paged_attention(&q, &cache, &cache, &table, &lengths).run(&cpu);
    let (mut k, mut v) = (cache.view().to_tensor().unwrap(), cache.view().to_tensor().unwrap());
    for (result, argument, kind) in [
        (paged(two(4.0, 3.0)).map(drop), "block_table", ErrorKind::Index),
        (paged(two(5.0, 1.0)).map(drop), "lengths", ErrorKind::Index),
        (paged(two(1.0, -1.0)).map(drop), "lengths", ErrorKind::Index),
        (
            paged_attention(&q, &codes, &codes, &table, &two(1.0, 1.0)).run(&cpu).map(drop),
            "k_scales",
            ErrorKind::Missing,
        ),
        (
            varlen_attention(&q, &q, &q, &two(2.0, 1.0), &two(1.0, 2.0)).run(&cpu).map(drop),
            "q_ends",
            ErrorKind::Index,
        ),
        (
            varlen_attention(&q, &q, &q, &two(1.0, 2.0), &two(1.0, 3.0)).run(&cpu).map(drop),
            "kv_ends",
            ErrorKind::Index,
        ),
        (write_cache(&q, &q, &mut k, &mut v, &two(0.0, 6.0)).run(&cpu), "slots", ErrorKind::Index),
        (write_cache(&q, &q, &mut k, &mut v, &two(0.0, -2.0)).run(&cpu), "slots", ErrorKind::Index),
    ] {
        let error = result.unwrap_err();
        assert_eq!((error.argument(), error.kind()), (argument, kind), "{error}");
    }
    assert_eq!([k.as_bytes(), v.as_bytes()], [cache.as_bytes(); 2]);
}
