//! The kinds of parameter that no shipped operator has yet, on an operator that has them all.

use std::sync::Arc;

use opwright_core::reference::{Array, Expected};
use opwright_core::{
    Accepts, Arena, Context, DType, Draw, ErrorKind, Handle, Hardware, Layout, Output, Phase, Result, Serial,
    Tensor, Tiling, Value, View, ViewMut, operator,
};

const F32: Accepts = Accepts::dtypes(&[DType::F32]);

operator! {
    /// Adds a list of rows into a total.
    pub fn tally -> Tally, TALLY;
    formula: "total += factor * sum(rows)",
    experimental: true,
    required {
        /// `[N]`.
        total: updated(F32),
        /// Each `[N]`.
        rows: tensors(F32),
        /// An `f32`.
        factor: handle("Factor"),
    }
    optional {
        /// Whether `before` is returned.
        keep: value(bool) = false,
    }
    outputs {}
    optional_outputs {
        /// The total as it was.
        before if keep: Output::new("total", "total.shape"),
    }
    infer: infer,
    tiling: tile,
    cpu: run,
    reference: reference,
    samples: samples,
}

struct Whole;

impl Tiling for Whole {
    fn phases(&self) -> Vec<Phase> {
        Vec::new()
    }
}

fn infer(args: &Tally<Layout>) -> Result<Vec<Layout>> {
    Ok(args.keep.then(|| args.total.dense()).into_iter().collect())
}

fn tile(_: &Tally<Layout>, _: &[Layout], _: &Hardware) -> Result<Whole> {
    Ok(Whole)
}

fn run(args: &Tally<View>, outputs: &mut [ViewMut], _: &Whole, _: &Context, _: Arena) -> Result<()> {
    outputs.iter_mut().try_for_each(|before| before.copy_from(args.total))?;
    // SAFETY: this is the kernel that was given the argument.
    let mut total = unsafe { args.total.updated() };
    let (total, factor) = (total.row::<f32>(0), args.factor.0.downcast_ref::<f32>().unwrap());
    for i in 0..total.len() {
        total.set(i, total.get(i) + factor * args.rows.iter().map(|row| row.get::<f32>(0, i)).sum::<f32>());
    }
    Ok(())
}

fn reference(args: &Tally<&Array>) -> Vec<Vec<Expected>> {
    let factor = f64::from(*args.factor.0.downcast_ref::<f32>().unwrap());
    let sum = |(i, &old): (usize, &f64)| {
        Expected::sum(args.rows.iter().map(|row| factor * row.data[i]).chain([old]))
    };
    let before = args.keep.then(|| args.total.data.iter().copied().map(Expected::exact).collect());
    before.into_iter().chain([args.total.data.iter().enumerate().map(sum).collect()]).collect()
}

fn samples(draw: &mut Draw) -> Vec<Tally<Tensor>> {
    draw.dtype = DType::F32;
    let case = |keep| {
        Tally::new(draw.floats(&[5]), [draw.floats(&[5]), draw.floats(&[5])].into(), Handle(Arc::new(3f32)))
            .keep(keep)
    };
    [false, true].map(case).into()
}

#[test]
fn it_joins_the_conformance_suite() {
    assert_eq!(opwright::check::samples(&TALLY, &[opwright::Token::best()], &Serial, 0).unwrap(), 6);
    assert!(TALLY.experimental && TALLY.summary() == "Adds a list of rows into a total.");
}

#[test]
fn the_typed_call_updates_in_place() {
    let (cpu, row) = (Context::new(&Serial).unwrap(), Tensor::from_slice(&[1f32, 2.0], &[2]).unwrap());
    let mut total = row.cast(DType::F32).unwrap();
    tally(&mut total, [row.view(); 2], Handle(Arc::new(10f32))).run(&cpu).unwrap();
    assert_eq!(total.to_f64(), [21.0, 42.0]);
}

#[test]
fn a_read_only_view_cannot_be_updated() {
    let row = Tensor::from_slice(&[1f32], &[1]).unwrap();
    let args = [
        Value::Tensor(row.view()),
        Value::Tensors([].into()),
        Value::Handle(Handle(Arc::new(1f32))),
        Value::Bool(false),
    ];
    let error = TALLY.call(&Context::new(&Serial).unwrap(), &args).unwrap_err();
    assert_eq!((error.kind(), error.argument()), (ErrorKind::Type, "total"));
}
