//! Gated operators whose gate and up weights are apart, each in a format of its own.

use opwright::DType::{Bf16, F16, F32, I32};
use opwright::Quant::{Fp8, Int4, Int8, W4a8, W8a8};
use opwright::{
    Activation, Call, Context, DType, Draw, ErrorKind, Plan, Quant, Tensor, Value, View, ViewMut, Workspace,
    check, context, fused_moe, gated_ffn, pack,
};
use opwright_core::reference::Array;
use opwright_tests::{everywhere, tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Plain,
    Packed,
    Codes(Quant),
}
use Format::{Codes, Packed, Plain};

impl Format {
    fn of(self, weight: View) -> Tensor {
        let cpu = context().unwrap();
        match self {
            Plain => weight.to_tensor(),
            Packed => pack(weight).run(&cpu),
            Codes(quant) => pack(weight).quant(quant).run(&cpu),
        }
        .unwrap()
    }
}

/// Gate, up and down.
const MIXTURES: [[Format; 3]; 6] = [
    [Codes(Int8), Codes(Int4), Packed],
    [Codes(Int4), Codes(Int8), Codes(W8a8)],
    [Codes(W8a8), Plain, Codes(Int4)],
    [Plain, Codes(W8a8), Plain],
    [Packed, Codes(Int4), Codes(Int8)],
    [Codes(Fp8), Codes(W8a8), Codes(Fp8)],
];

/// Holds a call to its reference, which is given the values that `unpack` finds in each weight.
fn assert_conforms<'a>(cpu: &Context, call: impl Call<'a>, [gate, up, down]: [Format; 3]) {
    let definition = call.definition();
    let check = |args: &[Value<View>]| {
        let dtype = args[0].tensors()[0].dtype();
        let array = |name: &str, view: &View| {
            let format =
                [("gate_up", gate), ("up", up), ("down", down)].into_iter().find(|one| one.0 == name);
            let format = match format {
                None | Some((_, Plain)) => return Array::new(view),
                Some((_, Packed)) => check::Format::Floats,
                Some((_, Codes(quant))) => check::Format::Mode(quant, None),
            };
            format.values(*view, dtype, cpu).unwrap()
        };
        let named = definition.params.iter().zip(args);
        let arrays: Vec<_> = named.map(|(param, value)| value.map(|view| array(param.name, view))).collect();
        let expected = definition.reference_of(&arrays).unwrap().remove(0);
        let got = definition.call(cpu, args).unwrap()[0].to_f64();
        assert_eq!(got.len(), expected.len());
        for (got, expected) in got.into_iter().zip(expected) {
            assert!(
                expected.admits(got, dtype),
                "{definition:?}, {gate:?} and {up:?}: {got} is not {expected:?}"
            );
        }
    };
    // SAFETY: no argument is updated in place.
    unsafe { call.with_values(check) }
}

#[test]
fn formats_may_differ() {
    everywhere(|cpu, dtype| {
        let draw = &mut Draw::new(dtype, 5);
        // An H of 35 ends inside a step of each format, and one of 40 does not.
        for (formats, (rows, hidden)) in
            MIXTURES.into_iter().flat_map(|one| [(one, (1, 40)), (one, (50, 35))])
        {
            let x = draw.floats(&[rows, hidden]);
            let mut weights = |experts: &[usize]| {
                let shapes = [[19, hidden], [19, hidden], [hidden, 19]];
                [0, 1, 2]
                    .map(|index| formats[index].of(draw.floats(&[experts, &shapes[index]].concat()).view()))
            };
            let [gate, up, down] = weights(&[]);
            assert_conforms(cpu, gated_ffn(&x, &gate, &down).up(&up), formats);

            let [gate, up, down] = weights(&[2]);
            let ids = draw.integers(I32, &[rows, 2], -1..2);
            let shares = draw.floats(&[rows, 2]);
            assert_conforms(cpu, fused_moe(&x, &gate, &down, &ids, &shares).up(&up), formats);
        }
    });
}

#[test]
fn equal_formats_give_the_bits_of_the_stacked_weight() {
    const INNER: usize = 83;
    everywhere(|cpu, dtype| {
        let draw = &mut Draw::new(dtype, 6);
        let experts = draw.floats(&[3, 2 * INNER, 70]);
        let experts_down = draw.floats(&[3, 70, INNER]);
        for format in [Plain, Packed, Codes(Int8), Codes(Int4), Codes(W8a8), Codes(W4a8), Codes(Fp8)] {
            let parts = |stacked: View| {
                let rows = |rows| format.of(stacked.slice(stacked.rank() - 2, rows).unwrap());
                [0..2 * INNER, 0..INNER, INNER..2 * INNER].map(rows)
            };
            for rows in [1, 7, 60] {
                let x = draw.floats(&[rows, 70]);
                let [both, gate, up] = parts(experts.view().matrix(&[0]));
                let down = format.of(experts_down.view().matrix(&[0]));
                let stacked = gated_ffn(&x, &both, &down).run(cpu).unwrap();
                let apart = gated_ffn(&x, &gate, &down).up(&up).run(cpu).unwrap();
                assert!(stacked.as_bytes() == apart.as_bytes(), "gated_ffn, {format:?}, {rows} rows");

                let [both, gate, up] = parts(experts.view());
                let down = format.of(experts_down.view());
                let ids = draw.integers(I32, &[rows, 2], 0..3);
                let shares = draw.floats(&[rows, 2]);
                let stacked = fused_moe(&x, &both, &down, &ids, &shares).run(cpu).unwrap();
                let apart = fused_moe(&x, &gate, &down, &ids, &shares).up(&up).run(cpu).unwrap();
                assert!(stacked.as_bytes() == apart.as_bytes(), "fused_moe, {format:?}, {rows} rows");
            }
        }
    });
}

fn has_blocks(plan: Plan) -> bool {
    plan.phases().iter().any(|phase| phase.blocks.iter().any(|&(name, _)| name == "row_blocks"))
}

/// The same 61 rows repeat through several blocks. Alone, they are enough to take the route that a block takes.
#[test]
fn blocks_of_rows_may_be_written_in_place() {
    const ROWS: usize = 2051;
    const HIDDEN: usize = 4099;
    let cpu = context().unwrap();
    for (dtype, formats) in [(Bf16, MIXTURES[0]), (F32, MIXTURES[2]), (F16, MIXTURES[3])] {
        let draw = &mut Draw::new(dtype, 7);
        let mut last_column = |shape: &[usize]| {
            draw.tensor(
                dtype,
                shape,
                |draw, i| if i % HIDDEN == HIDDEN - 1 { 1.5 + draw.number() } else { 0.0 },
            )
        };
        let few = last_column(&[61, HIDDEN]);
        let plain =
            [last_column(&[1, 1, HIDDEN]), last_column(&[1, 1, HIDDEN]), draw.floats(&[1, HIDDEN, 1])];
        let [gates, ups, downs] = [0, 1, 2].map(|index| formats[index].of(plain[index].view()));
        let [gate, up, down] = [0, 1, 2].map(|index| formats[index].of(plain[index].view().matrix(&[0])));
        let id = tensor(I32, &[1, 1], &[0.0]);
        let share = tensor(F32, &[1, 1], &[0.5]);

        macro_rules! compare {
            (|$x:ident| $call:expr) => {{
                let expected = {
                    let $x = few.view();
                    $call
                }
                .run(&cpu)
                .unwrap();
                assert!(expected.as_bytes().iter().any(|&byte| byte != 0));
                let mut memory = Tensor::zeros(dtype, &[ROWS, HIDDEN]).unwrap();
                let layout = *memory.layout();
                let bytes = memory.as_bytes_mut();
                bytes
                    .chunks_mut(few.bytes())
                    .for_each(|rows| rows.copy_from_slice(&few.as_bytes()[..rows.len()]));
                let start = bytes.as_mut_ptr();
                // SAFETY: the two views meet only as the arguments of one call.
                let $x = unsafe { View::from_raw(start, layout) };
                // SAFETY: as above.
                let out = unsafe { ViewMut::from_raw(start, layout) }.unwrap();
                assert!(has_blocks($call.plan(&cpu.hardware(), None).unwrap()));
                $call.run_into(&cpu, [out], &mut Workspace::new()).unwrap();
                let mut repeats = memory.as_bytes().chunks(few.bytes());
                assert!(
                    repeats.all(|rows| expected.as_bytes().starts_with(rows)),
                    "{formats:?}: {}",
                    stringify!($call)
                );
            }};
        }
        compare!(|x| gated_ffn(x, &gate, &down).up(&up));
        compare!(|x| {
            let [ids, shares] = [&id, &share].map(|one| one.view().broadcast_to(&[x.rows(), 1]).unwrap());
            fused_moe(x, &gates, &downs, ids, shares).up(&ups)
        });
    }
}

#[test]
fn the_input_is_converted_once_for_weights_that_read_it_alike() {
    let hardware = context().unwrap().hardware();
    // No kernel reads rows of f16 as they are.
    let square = tensor(F16, &[32, 32], &[1.0]);
    for (gate, up, conversions) in
        [(Codes(W8a8), Codes(W8a8), 1), (Codes(Int8), Codes(Int4), 1), (Codes(W8a8), Plain, 2)]
    {
        let [gate, up] = [gate, up].map(|format| format.of(square.view()));
        let plan = gated_ffn(&square, &gate, &square).up(&up).plan(&hardware, None).unwrap();
        assert_eq!(
            plan.phases().iter().filter(|phase| phase.name == "convert the input").count(),
            conversions
        );
    }
}

#[test]
fn up_must_have_the_shape_of_the_gate() {
    let cpu = context().unwrap();
    let ones = |dtype: DType, shape: &[usize]| tensor(dtype, shape, &[1.0]);
    let refused = |result: opwright::Result<Tensor>, kind, words: &str| {
        let error = result.unwrap_err();
        assert!(
            (error.kind(), error.argument()) == (kind, "up") && error.to_string().contains(words),
            "{error}"
        );
    };
    let x = ones(F32, &[1, 4]);
    let (gate, down) = (ones(F32, &[3, 4]), ones(F32, &[4, 3]));
    let with = |up: &Tensor| gated_ffn(&x, &gate, &down).activation(Activation::Relu).up(up).run(&cpu);
    assert_eq!(with(&gate).unwrap().to_f64(), [48.0; 4]);
    refused(with(&ones(F32, &[6, 4])), ErrorKind::Shape, "the shape [3, 4] of gate_up");
    refused(with(&ones(F32, &[3, 5])), ErrorKind::Shape, "the shape [N, 4]");
    assert_eq!(with(&ones(F16, &[3, 4])).unwrap().to_f64(), [48.0; 4]);
    let [narrow_x, narrow_gate, narrow_down] = [&x, &gate, &down].map(|tensor| tensor.cast(F16).unwrap());
    refused(
        gated_ffn(&narrow_x, &narrow_gate, &narrow_down).up(&gate).run(&cpu),
        ErrorKind::Type,
        "f16, like x",
    );
    let mut damaged = Packed.of(gate.view());
    damaged.as_bytes_mut()[0] = 0;
    refused(with(&damaged), ErrorKind::Value, "the bytes that pack returns");

    let (gates, downs) = (ones(F32, &[2, 3, 4]), ones(F32, &[2, 4, 3]));
    let (ids, shares) = (ones(I32, &[1, 1]), ones(F32, &[1, 1]));
    let fewer = fused_moe(&x, &gates, &downs, &ids, &shares).up(&ones(F32, &[1, 3, 4])).run(&cpu);
    refused(fewer, ErrorKind::Shape, "the shape [2, 3, 4] of gate_up");
}
