//! Every operator on calls that nobody wrote. Each must match the reference or return an error.
//!
//! `OPWRIGHT_SEEDS=0..100000` runs other cases, and `OPWRIGHT_ONLY=rope,add` fewer operators. After a
//! crash, `--nocapture` shows the call.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use opwright::{Context, DType, Error, Expected, Kind, Tensor, Value};
use opwright_core::reference::Array;
use opwright_tests::cases::{Case, Dice, Operand, Outcome, Strides};
use opwright_tests::{POOL, chosen_operators, operators_named};

#[test]
fn a_changed_sample_matches_its_reference_or_is_refused() {
    let seeds = std::env::var("OPWRIGHT_SEEDS").unwrap_or("0..200".into());
    let (first, end) = seeds.split_once("..").expect("OPWRIGHT_SEEDS is FIRST..END");
    let (tokens, mut failures) = (opwright_tests::tokens(), Vec::new());
    for definition in chosen_operators() {
        let (mut matched, mut refused) = (0, 0);
        for seed in first.parse().unwrap()..end.parse().unwrap() {
            let bytes = Dice::seeded(seed);
            let dice = &mut Dice::new(&bytes);
            let case = Case::draw(definition, 20_000, dice);
            let context = Context::with_token(&*POOL, dice.pick(&tokens));
            match catch_unwind(AssertUnwindSafe(|| {
                case.judge(&context, Strides::Any, dice, |call| println!("{seed}: {call}"))
            })) {
                Ok(Outcome::Matched) => matched += 1,
                Ok(Outcome::Refused(_)) => refused += 1,
                Ok(Outcome::Vast) => {}
                Err(_) => failures.push(format!("{} with seed {seed}", definition.name)),
            }
        }
        println!("{}: {matched} matched, {refused} refused", definition.name);
        // Refusing everything would keep the property too. A call without tensors has little to get wrong.
        let has_tensors = definition.params.iter().any(|param| param.kind.accepts().is_some());
        if matched + refused >= 100 && (matched < refused / 10 || has_tensors && refused < matched / 10) {
            failures.push(format!("{}: {matched} matched and {refused} refused", definition.name));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// A vast size must cost nothing until the call runs, and nothing at all where another size is zero.
#[test]
fn each_size_of_each_sample_may_be_zero_or_vast() {
    const VAST: usize = 1 << 45;
    let cpu = Context::new(&*POOL).unwrap();
    for sample in chosen_operators().flat_map(|definition| Case::samples(definition, DType::Bf16)) {
        let sizes: BTreeSet<usize> = sample.operands().flat_map(|operand| operand.shape.clone()).collect();
        let is_small = sample.operands().all(|operand| operand.stored.data.len() < 2000);
        for &size in sizes.iter().filter(|_| is_small) {
            let others = sizes.iter().copied().filter(|&other| other != size);
            let each_other = others.clone().map(|other| (VAST, vec![other]));
            for (own, zeroed) in
                [(0, vec![]), (VAST, vec![]), (VAST, others.collect())].into_iter().chain(each_other)
            {
                let mut case = sample.clone();
                case.replace(
                    |extent| match extent {
                        _ if extent == size => own,
                        _ if zeroed.contains(&extent) => 0,
                        _ => extent,
                    },
                    |integer| integer,
                );
                let outcome =
                    case.judge(&cpu, Strides::Dense, &mut Dice::new(&[]), |call| println!("{call}"));
                assert!(own == 0 || outcome != Outcome::Matched);
            }
        }
    }
}

/// torch_npu and its like pass these for what they do not use, in whatever dtype is at hand.
#[test]
fn canns_operators_take_empty_and_scalar_tensors_for_null() {
    let cpu = Context::new(&*POOL).unwrap();
    let entry_points = chosen_operators().filter(|definition| definition.entry_point.is_some());
    let mut failures = BTreeSet::new();
    for sample in entry_points.flat_map(|definition| Case::samples(definition, DType::Bf16)) {
        let expected = sample.definition.reference_of(&arrays(sample)).unwrap();
        for (dtype, shape) in [(DType::F32, &[0][..]), (DType::I16, &[]), (DType::I16, &[1, 0, 2])] {
            let placeholder = Operand::new(&Tensor::zeros(dtype, shape).unwrap());
            let mut case = sample.clone();
            for (param, value) in case.definition.params.iter().zip(&mut case.args) {
                match (param.kind, &*value) {
                    (Kind::Ints, Value::Absent) => *value = Value::Ints([].into()),
                    (_, Value::Absent) if param.is_placeholder([shape]) && param.kind.is_list() => {
                        *value = Value::Tensors(vec![placeholder.clone(); shape.len()].into());
                    }
                    (_, Value::Absent) if param.is_placeholder([shape]) => {
                        *value = Value::Tensor(placeholder.clone())
                    }
                    _ => {}
                }
            }
            match case.judge(&cpu, Strides::Dense, &mut Dice::new(&[]), |call| println!("{call}")) {
                Outcome::Matched => {}
                other => drop(failures.insert(format!("{other:?}"))),
            }
            // The results are those of the call with nulls, and the placeholders are left as they were.
            let values = |results: &[Vec<Expected>]| -> Vec<Vec<u64>> {
                let used = results.iter().filter(|result| result.len() > 1);
                used.map(|result| result.iter().map(|x| x.value.to_bits()).collect()).collect()
            };
            assert!(values(&case.definition.reference_of(&arrays(&case)).unwrap()) == values(&expected));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

fn arrays(case: &Case) -> Vec<Value<Array>> {
    case.args.iter().map(|value| value.map(|operand| operand.stored.clone())).collect()
}

#[test]
fn no_sample_touches_the_page_after_a_tensor_or_the_one_before() {
    for definition in chosen_operators() {
        let samples = DType::FLOATS.iter().flat_map(|&dtype| Case::samples(definition, dtype));
        for (seed, sample) in samples.enumerate() {
            for token in opwright_tests::tokens() {
                // With no bytes, every tensor is dense and ends at its guard page.
                for bytes in [Vec::new(), Dice::seeded(seed as u64)] {
                    let context = Context::with_token(&*POOL, token);
                    let outcome = sample
                        .judge(&context, Strides::Any, &mut Dice::new(&bytes), |call| println!("{call}"));
                    let is_excused =
                        matches!(&outcome, Outcome::Refused(error) if wants_dense_bytes(sample, error));
                    assert!(outcome == Outcome::Matched || (is_excused && !bytes.is_empty()), "{outcome:?}");
                }
            }
        }
    }
}

/// Whether `error` refuses the strides of a tensor of bytes, as those of a packed weight have to be dense.
fn wants_dense_bytes(sample: &Case, error: &Error) -> bool {
    let mut args = sample.definition.params.iter().zip(&sample.args);
    let culprit = args.find(|(param, _)| param.name == error.argument());
    let is_bytes = |operand: &Operand| operand.stored.dtype == DType::U8;
    culprit.is_some_and(|(_, value)| value.tensors().iter().any(is_bytes))
        && error.to_string().contains("with strides")
}

#[test]
#[should_panic(expected = "\"rpoe\", which is no operator")]
fn a_mistyped_operator_is_not_skipped() {
    assert_eq!(operators_named("Add, rope").len(), 2);
    operators_named("add,rpoe");
}
