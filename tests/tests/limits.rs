//! Tensors past 2^31 elements, and many threads that call at once.

use memmap2::{MmapMut, MmapOptions};
use opwright::DType::{Bf16, I32, U8};
use opwright::{
    Context, DType, Draw, Kind, Layout, Plan, Serial, Tensor, Value, View, ViewMut, Workspace, add,
    attention, bf16, grouped_linear, linear, rms_norm,
};
use opwright_tests::cases::{Case, Dice, Outcome, Strides};
use opwright_tests::ranks::on_threads;
use opwright_tests::{POOL, chosen_operators, tensor};

#[test]
fn every_operator_reaches_elements_that_are_2_to_the_32_apart() {
    let cpu = Context::new(&*POOL).unwrap();
    for definition in chosen_operators() {
        for (seed, sample) in Case::samples(definition, Bf16).iter().enumerate() {
            let bytes = Dice::seeded(seed as u64);
            let outcome = sample.judge(&cpu, Strides::Far, &mut Dice::new(&bytes), |call| println!("{call}"));
            // Some of CANN's storage forms have to be dense.
            let must_be_dense = |error: &opwright::Error| error.to_string().contains("strides");
            assert!(
                matches!(&outcome, Outcome::Matched)
                    || matches!(&outcome, Outcome::Refused(error) if must_be_dense(error)),
                "{outcome:?}"
            );
        }
    }
}

/// A tensor of zeros, which takes memory only where it is written.
struct Sparse(MmapMut, Layout);

impl Sparse {
    /// Its last row is `value`.
    fn new(dtype: DType, shape: &[usize], value: f64) -> Self {
        let (layout, row) =
            (Layout::new(dtype, shape).unwrap(), tensor(dtype, &shape[shape.len() - 1..], &[value]));
        assert!(layout.len() > 1 << 31);
        let mut memory = MmapOptions::new().len(layout.bytes()).no_reserve_swap().map_anon().unwrap();
        _ = memory.advise(memmap2::Advice::HugePage);
        memory[layout.bytes() - row.bytes()..].copy_from_slice(row.as_bytes());
        Self(memory, layout)
    }

    fn view(&self) -> View<'_> {
        View::from_bytes(&self.0, self.1).unwrap()
    }

    /// Two views of it, for a result in place.
    fn twice(&mut self) -> (View<'_>, ViewMut<'_>) {
        let start = self.0.as_mut_ptr();
        // SAFETY: the mapping has the layout's size, and the views meet only as the arguments of one call.
        unsafe { (View::from_raw(start, self.1), ViewMut::from_raw(start, self.1).unwrap()) }
    }
}

/// One test, so that only one of them at a time takes up to 4 GB.
#[test]
fn dense_tensors_may_pass_2_to_the_31_elements() {
    const ROWS: usize = (1 << 19) + 3;
    let (cpu, workspace) = (Context::new(&*POOL).unwrap(), &mut Workspace::new());
    let ones = tensor(Bf16, &[4096], &[1.0]);
    let is_zero_but_the_last = |values: &[f64], last| {
        values.split_last().is_some_and(|(&end, rest)| end == last && rest.iter().all(|&x| x == 0.0))
    };

    let mut matrix = Sparse::new(Bf16, &[ROWS, 4096], 0.5);
    assert!(is_zero_but_the_last(&linear(&ones, matrix.view()).run(&cpu).unwrap().to_f64(), 2048.0));
    let (stack, ends) = (ones.view().reshape(&[1, 1, 4096]).unwrap(), tensor(I32, &[1], &[ROWS as f64]));
    assert!(is_zero_but_the_last(
        &grouped_linear(matrix.view(), stack, &ends).run(&cpu).unwrap().to_f64(),
        2048.0
    ));

    // The last 16 keys score 128, and the others 0.
    let (q, cache) =
        (ones.view().slice(0, 0..256).unwrap(), matrix.view().reshape(&[1, 1, 16 * ROWS, 256]).unwrap());
    let out = attention(q.reshape(&[1, 1, 1, 256]).unwrap(), cache, cache).scale(1.0).run(&cpu).unwrap();
    assert_eq!(out.to_f64(), [0.5; 256]);

    let (x, out) = matrix.twice();
    rms_norm(x, &ones).run_into(&cpu, [out], workspace).unwrap();
    assert_eq!([0, ROWS - 1].map(|row| matrix.view().get::<bf16>(row, 4095).to_f32()), [0.0, 1.0]);
    drop(matrix);

    let mut bytes = Sparse::new(U8, &[(1 << 29) + 1, 4], 7.0);
    let (x, out) = bytes.twice();
    add(x, &tensor(U8, &[], &[1.0])).run_into(&cpu, [out], workspace).unwrap();
    assert_eq!([0, (1 << 31) - 1, 1 << 31, (1 << 31) + 3].map(|at| bytes.0[at]), [1, 1, 8, 8]);
}

#[test]
fn threads_that_share_a_plan_and_a_pool_get_the_bits_of_one_alone() {
    let (alone, shared) = (Context::new(&Serial).unwrap(), Context::new(&*POOL).unwrap());
    let mut hardware = shared.hardware();
    hardware.grain = 1;
    // A group takes one call at a time.
    let is_local = |kind| !matches!(kind, Kind::Handle(_));
    for definition in
        chosen_operators().filter(|definition| definition.params.iter().all(|p| is_local(p.kind)))
    {
        let draw = || definition.samples(&mut Draw::new(Bf16, 3)).pop().unwrap();
        let layouts = draw().iter().map(|value| value.map(|tensor| *tensor.layout())).collect();
        let (plan, sample) = (Plan::new(definition, layouts, None, &hardware).unwrap(), draw());
        let results = |cpu: &Context| -> Vec<Vec<u8>> {
            let mut sample: Vec<_> =
                sample.iter().map(|value| value.map(|x| x.view().to_tensor().unwrap())).collect();
            // SAFETY: the views go to the one call below.
            let (mut outputs, args) =
                (plan.allocate_outputs().unwrap(), unsafe { definition.lend(&mut sample) });
            let mut views: Vec<_> = outputs.iter_mut().map(Tensor::view_mut).collect();
            plan.run_values(cpu, &args, &mut views, Workspace::new().fit(&plan).unwrap()).unwrap();
            outputs
                .iter()
                .chain(sample.iter().flat_map(Value::tensors))
                .map(|x| x.as_bytes().to_vec())
                .collect()
        };
        let expected = results(&alone);
        assert_eq!(on_threads(8, |_| (0..4).all(|_| results(&shared) == expected)), [true; 8], "{plan}");
    }
}
