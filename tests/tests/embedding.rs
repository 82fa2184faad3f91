//! Rows of a plain, packed or quantised table.

use opwright::DType::{Bf16, F16, F32, I32, I64};
use opwright::{DType, Draw, ErrorKind, Quant, Tensor, View, Workspace, context, embedding, pack, unpack};
use opwright_tests::tensor;

#[test]
fn rows_have_the_bits_of_unpack_rounded_once() {
    let cpu = context().unwrap();
    let ids = [34, 0, 16, 15, 34, 7];
    for &dtype in DType::FLOATS {
        let weight = Draw::new(dtype, 1).floats(&[35, 131]);
        for quant in [None].into_iter().chain(Quant::ALL.iter().copied().map(Some)) {
            let table = pack(&weight).quant(quant).run(&cpu).unwrap();
            let unpacked = unpack(&table).run(&cpu).unwrap();
            for wanted in [None, Some(F32), Some(F16), Some(Bf16)] {
                let all = unpacked.cast(wanted.unwrap_or(unpacked.dtype())).unwrap();
                let rows: Vec<_> = all.as_bytes().chunks(all.bytes() / 35).collect();
                let expected = ids.map(|id: i32| rows[id as usize]).concat();
                for table in [&table, &unpacked] {
                    let got =
                        embedding(View::new(&ids, &[2, 3]).unwrap(), table).dtype(wanted).run(&cpu).unwrap();
                    assert_eq!((got.shape(), got.dtype()), (&[2, 3, 131][..], all.dtype()));
                    assert!(got.as_bytes() == expected, "{table:?}, {quant:?}, as {wanted:?}");
                }
            }
        }
    }
}

#[test]
fn a_table_is_neither_copied_nor_read_whole() {
    let cpu = context().unwrap();
    let elements = tensor(F32, &[3, 2], &[1.0, 0.0, 2.0, 0.0, 3.0, 0.0]);
    let row = elements.view().slice(1, 0..1).unwrap().transpose(0, 1).unwrap();
    let table = row.broadcast_to(&[1 << 50, 3]).unwrap();
    let id = Tensor::from_slice(&[(1i64 << 50) - 1], &[]).unwrap();
    assert_eq!(embedding(&id, table).plan(&cpu.hardware(), None).unwrap().workspace_size(), 0);
    assert_eq!(embedding(&id, table).run(&cpu).unwrap().to_f64(), [1.0, 2.0, 3.0]);
}

#[test]
fn a_bad_id_is_named_and_nothing_is_written() {
    let cpu = context().unwrap();
    let weight = tensor(F32, &[5, 2], &[1.0]);
    let mut out = tensor(F32, &[2, 2, 2], &[7.0]);
    // The rest of a packed table's last panel is in its memory, but is no row.
    for table in [&pack(&weight).run(&cpu).unwrap(), &weight] {
        for bad in [5, -1, 1 << 32, i64::MIN] {
            let ids = Tensor::from_slice(&[0, 4, bad, 1], &[2, 2]).unwrap();
            let error =
                embedding(&ids, table).run_into(&cpu, [out.view_mut()], &mut Workspace::new()).unwrap_err();
            assert_eq!((error.kind(), error.argument()), (ErrorKind::Index, "ids"));
            assert!(error.to_string().ends_with(&format!("below 5, got {bad} at [1, 0]")), "{error}");
        }
    }
    assert_eq!(out.to_f64(), [7.0; 8]);
}

#[test]
fn bad_arguments_are_named() {
    let cpu = context().unwrap();
    let refusal = |ids: &Tensor, weight: &Tensor, dtype: Option<DType>| {
        embedding(ids, weight).dtype(dtype).run(&cpu).unwrap_err().to_string()
    };
    let ids = tensor(I64, &[1], &[0.0]);
    let table = tensor(F32, &[2, 2], &[1.0]);
    let stack = tensor(F32, &[1, 2, 2], &[1.0]);
    for weight in [&pack(&stack).run(&cpu).unwrap(), &stack, &tensor(F32, &[2], &[1.0])] {
        assert!(refusal(&ids, weight, None).starts_with("embedding: weight: expected the shape [N, K], got"));
    }
    assert!(refusal(&table, &table, None).starts_with("embedding: ids: expected a tensor of i32 or i64"));
    assert!(
        refusal(&tensor(I32, &[1; 8], &[0.0]), &table, None)
            .starts_with("embedding: ids: expected at most 7")
    );
    assert!(refusal(&ids, &table, Some(I32)).starts_with("embedding: dtype: expected f32, f16 or bf16"));
}
