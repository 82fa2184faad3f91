//! What is particular to the kernels on a matrix unit: on this processor's, if it has one, and on the model of AMX.

mod blocks;

use opwright::DType::{Bf16, F32, I32};
use opwright::{
    BlockFormat, Call, Context, Draw, Executor, Isa, Quant, Serial, Tensor, Token, attention,
    attention_backward, check, fused_moe, gated_ffn, grouped_linear, linear, linear_backward, pack,
    pack_blocks,
};
use opwright_simd::MatrixUnit;
use opwright_simd::amx::{Amx, TileConfig};
use opwright_tests::{POOL, tensor, tokens};

fn matrix_tokens() -> Vec<Token> {
    tokens().into_iter().filter(|token| token.matrix_unit().is_some()).collect()
}

fn contexts() -> impl Iterator<Item = Context<'static>> {
    matrix_tokens().into_iter().map(|token| Context::with_token(&*POOL, token))
}

#[track_caller]
fn conforms<'a>(call: impl Call<'a>) {
    let definition = call.definition();
    // SAFETY: the check only reads the views, and runs on copies.
    let checked = unsafe { call.with_values(|args| check::case(definition, args, &matrix_tokens(), &*POOL)) };
    if let Err(failure) = checked {
        panic!("{failure}");
    }
}

#[test]
fn products_conform_across_every_block_of_the_loop_nest() {
    let mut draw = Draw::new(Bf16, 1);
    // Several blocks of K, for bytes too; of NC columns; and of MC rows.
    for (rows, columns, inner) in [(35, 33, 1100), (50, 290, 40), (530, 18, 70)] {
        conforms(linear(&draw.floats(&[rows, inner]), &draw.floats(&[columns, inner])));
    }
    // Groups for the vector kernels lie between groups for the matrix unit.
    let ends = tensor(I32, &[6], &[1.0, 34.0, 34.0, 38.0, 54.0, 56.0]);
    conforms(grouped_linear(&draw.floats(&[60, 530]), &draw.floats(&[6, 20, 530]), &ends));
    // Experts of over 48 rows, whose hidden rows span two ranges of K.
    let (ids, scales) = (tensor(I32, &[60, 2], &[0.0, 2.0]), draw.floats(&[60, 2]));
    conforms(fused_moe(
        &draw.floats(&[60, 70]),
        &draw.floats(&[3, 1060, 70]),
        &draw.floats(&[3, 70, 530]),
        &ids,
        &scales,
    ));
    // A weight's gradient sums over more rows than are copied at once.
    conforms(linear_backward(&draw.floats(&[531, 20]), &draw.floats(&[531, 35]), &draw.floats(&[20, 35])));
}

#[test]
fn attention_conforms_where_a_window_starts_inside_a_tile() {
    let mut draw = Draw::new(Bf16, 6);
    // Heads of two and a half tiles, and values of less than one.
    let (q, k, v) =
        (draw.floats(&[1, 3, 70, 80]), draw.floats(&[1, 1, 250, 80]), draw.floats(&[1, 1, 250, 24]));
    let forward = || attention(&q, &k, &v).causal(true).window(101).return_lse(true);
    conforms(forward());
    let cpu = opwright::context().unwrap();
    let [out, lse] = forward().run_all(&cpu).unwrap().try_into().unwrap();
    conforms(
        attention_backward(&draw.floats(&[1, 3, 70, 24]), &q, &k, &v, &out, &lse).causal(true).window(101),
    );
}

#[test]
fn a_row_has_the_same_bits_in_any_batch() {
    let mut draw = Draw::new(Bf16, 2);
    let (x, weight) = (draw.floats(&[70, 1100]), draw.floats(&[40, 1100]));
    for cpu in contexts() {
        for packed in [pack(&weight), pack(&weight).quant(Quant::W8a8)].map(|call| call.run(&cpu).unwrap()) {
            let all = linear(&x, &packed).run(&cpu).unwrap();
            for rows in [0..1, 69..70, 3..8, 10..26, 20..53] {
                let some = linear(x.view().slice(0, rows.clone()).unwrap(), &packed).run(&cpu).unwrap();
                assert_eq!(
                    some.to_f64(),
                    all.view().slice(0, rows).unwrap().to_f64(),
                    "{}",
                    cpu.token().isa()
                );
            }
        }
    }
}

#[test]
fn sums_of_bytes_are_those_of_the_vector_kernels() {
    let mut draw = Draw::new(F32, 3);
    let x = draw.floats(&[37, 1031]);
    let vectors = Token::available().filter(|token| token.matrix_unit().is_none()).last().unwrap();
    let vectors = Context::with_token(&Serial, vectors);
    let packed = pack(&draw.floats(&[50, 1031])).quant(Quant::W8a8).run(&vectors).unwrap();
    let expected = linear(&x, &packed).run(&vectors).unwrap();
    for cpu in contexts() {
        assert_eq!(linear(&x, &packed).run(&cpu).unwrap().as_bytes(), expected.as_bytes());
    }
}

/// No vector kernel sums in this order, so it also shows that the tiles did the work.
#[test]
fn amx_sums_each_32_k_as_an_even_and_an_odd_chain() {
    let mut draw = Draw::new(Bf16, 4);
    let (grad, x) = (draw.floats(&[600, 20]), draw.floats(&[600, 40]));
    let (left, right) = (grad.to_f64(), x.to_f64());
    let sum = |n: usize, k: usize| {
        let product = |row: usize| (left[row * 20 + n] * right[row * 40 + k]) as f32;
        let chain =
            |first: usize| (first..600.min(first + 31)).step_by(2).fold(0.0, |sum, row| sum + product(row));
        (0..600).step_by(32).fold(0.0f32, |sum, first| sum + (chain(first) + chain(first + 1)))
    };
    let expected: Vec<f64> = (0..20 * 40).map(|at| sum(at / 40, at % 40).into()).collect();

    for cpu in contexts().filter(|cpu| matches!(cpu.token().isa(), Isa::Amx | Isa::AmxModel)) {
        // Adding the negated rounded sums leaves the bits that rounding to bf16 would hide.
        let rounded = Tensor::from_fn(Bf16, &[20, 40], |at| expected[at]).unwrap().to_f64();
        let rows = grad.view().transpose(0, 1).unwrap();
        let weight = x.view().transpose(0, 1).unwrap();
        for n in 0..20 {
            let bias = Tensor::from_fn(F32, &[40], |k| -rounded[n * 40 + k]).unwrap();
            let residues = linear(rows, weight).bias(&bias).run(&cpu).unwrap().to_f64();
            let exact = Tensor::from_fn(Bf16, &[40], |k| expected[n * 40 + k] - rounded[n * 40 + k]).unwrap();
            assert_eq!(residues[n * 40..][..40], exact.to_f64());
        }
    }
}

#[test]
fn padding_never_carries_a_nan_to_another_row_or_channel() {
    for cpu in contexts() {
        // K ends inside a tile, so a whole one would run on into the next row and the next panel.
        for (rows, inner) in [(7, 6), (17, 38), (33, 70)] {
            let spoilt = |shape: [usize; 2], row: usize| {
                Tensor::from_fn(Bf16, &shape, |at| if at / inner == row { f64::NAN } else { 1.0 }).unwrap()
            };
            let weight = spoilt([33, inner], 16);
            for weight in [pack(&weight).run(&cpu).unwrap(), weight] {
                let out = linear(&spoilt([rows, inner], 1), &weight).run(&cpu).unwrap().to_f64();
                for (at, sum) in out.into_iter().enumerate() {
                    assert!(if at / 33 == 1 || at % 33 == 16 { sum.is_nan() } else { sum == inner as f64 });
                }
            }
        }
    }
}

/// A host whose threads use the tiles too, and count on finding them as they left them.
struct Host<U> {
    unit: U,
    config: TileConfig,
}

impl<U: Amx> Host<U> {
    fn around(&self, work: impl FnOnce()) {
        // SAFETY: the test's configurations are valid.
        unsafe { self.unit.set_config(&self.config) };
        work();
        assert_eq!(self.unit.config(), self.config);
    }
}

impl<U: Amx + Sync> Executor for Host<U> {
    fn threads(&self) -> usize {
        2
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        std::thread::scope(|scope| (0..workers).for_each(|_| drop(scope.spawn(|| self.around(worker)))));
    }
}

fn every_user_of_the_tiles(cpu: &Context) {
    let mut draw = Draw::new(Bf16, 5);
    let (x, square) = (draw.floats(&[128, 256]), draw.floats(&[256, 256]));
    linear(&x, &pack(&square).quant(Quant::W8a8).run(cpu).unwrap()).run(cpu).unwrap();
    // Each of these shapes the tiles in its own way.
    for format in [BlockFormat::Q4K, BlockFormat::Q4_0, BlockFormat::Nvfp4] {
        let blocks = format.random_blocks(&mut draw, &[128, 256]);
        linear(&x, &pack_blocks(&blocks, format).run(cpu).unwrap()).run(cpu).unwrap();
    }
    linear_backward(&x, &x, &square).run(cpu).unwrap();
    gated_ffn(&x, &square, &draw.floats(&[256, 128])).run(cpu).unwrap();
    let (ids, scales) = (tensor(I32, &[128, 1], &[0.0, 1.0]), tensor(F32, &[128, 1], &[1.0]));
    fused_moe(&x, &draw.floats(&[2, 256, 256]), &draw.floats(&[2, 256, 128]), &ids, &scales)
        .run(cpu)
        .unwrap();
    let q = draw.floats(&[1, 2, 100, 64]);
    let [out, lse] = attention(&q, &q, &q).return_lse(true).run_all(cpu).unwrap().try_into().unwrap();
    attention_backward(&q, &q, &q, &q, &out, &lse).run(cpu).unwrap();
}

#[test]
fn every_thread_gets_its_tile_configuration_back() {
    fn with_each_host(token: Token, unit: impl Amx + Sync) {
        // Small tiles of its own, which would fault our kernels; and released ones.
        for config in [TileConfig::new(&[(4, 16), (2, 64)]), TileConfig::default()] {
            let host = Host { unit, config };
            host.around(|| every_user_of_the_tiles(&Context::with_token(&host, token)));
            host.around(|| every_user_of_the_tiles(&Context::with_token(&Serial, token)));
        }
    }
    for token in matrix_tokens() {
        match token.matrix_unit() {
            #[cfg(target_arch = "x86_64")]
            Some(MatrixUnit::Amx(unit)) => with_each_host(token, unit),
            Some(MatrixUnit::AmxModel(unit)) => with_each_host(token, unit),
            _ => {}
        }
    }
}

#[test]
fn the_model_is_used_only_by_name() {
    assert_eq!("AMX model".parse(), Ok(Isa::AmxModel));
    assert!(Token::available().chain([Token::best()]).all(|token| token.isa() != Isa::AmxModel));
    if let Some(last) = Token::available().last().filter(|token| token.matrix_unit().is_some()) {
        assert_eq!(Token::best().isa(), last.isa());
    }
}
