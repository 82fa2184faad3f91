//! Each instruction set's data movement and rounding, against plain scalar code.

use std::array::from_fn;

use opwright_simd::{
    Float, Isa, LANES, Simd, Span, SpanMut, Token, Vector, bf16, dispatch, f16, select_exact,
};

fn lane_moves<S: Simd>(simd: S) {
    let row = |r: usize| simd.vector(from_fn(|c| (r * LANES + c) as f32));
    let mut square = from_fn(row);
    Vector::transpose(&mut square);
    for (c, column) in square.iter().enumerate() {
        assert_eq!(column.to_array(), from_fn(|r| (r * LANES + c) as f32));
    }
    assert_eq!(row(0).swap_neighbours().to_array(), from_fn(|c| (c ^ 1) as f32));
    assert_eq!(Vector::reduce_sums(from_fn(row)), [120.0, 376.0, 632.0, 888.0]);
    assert_eq!((row(1).reduce_sum(), row(1).reduce_max()), (376.0, 31.0));
    assert_eq!(S::Vector::bits(row(0).less(simd.splat(9.0))), 0x01ff);

    let pairs = S::Vector::zip_bf16(row(0), row(1));
    let (even, odd) = pairs.unzip_bf16();
    assert_eq!((even.to_array(), odd.to_array()), (row(0).to_array(), row(1).to_array()));
    assert_eq!(row(2).dot_bf16(pairs, pairs).to_array(), (row(2) + even * even + odd * odd).to_array());

    let halves: [u16; 2 * LANES] = from_fn(|i| bf16::from_f32(i as f32).to_bits());
    let bytes: [i8; LANES] = from_fn(|i| i as i8 - 16);
    // SAFETY: each pointer has `LANES` elements behind it.
    let (zipped, widened) =
        unsafe { (simd.load_pairs(halves.as_ptr(), halves[LANES..].as_ptr()), simd.load_i8(bytes.as_ptr())) };
    assert_eq!(
        (zipped.to_array(), widened.to_array()),
        (pairs.to_array(), (row(0) - simd.splat(16.0)).to_array())
    );
}

#[test]
fn lanes_move_as_documented() {
    for token in Token::available() {
        dispatch!(token, |simd| lane_moves(simd));
    }
}

fn integers<S: Simd>(simd: S) {
    let vector = |words: [u32; LANES]| simd.vector(words.map(f32::from_bits));
    let words: [u32; LANES] =
        from_fn(|i| if i < 2 { [u32::MAX, 0x8080_8080][i] } else { 0x9e37_79b9_u32.wrapping_mul(i as u32) });
    let field =
        |bits: u32, at: u32| words.map(|word| ((word << (32 - bits - at)) as i32 >> (32 - bits)) as f32);
    let unzipped = |pairs: S::Vector| (pairs.unzip_bf16().0.to_array(), pairs.unzip_bf16().1.to_array());
    for at in [0, 4, 8, 12] {
        assert_eq!(vector(words).field::<4>(at + 16).to_array(), field(4, at + 16));
        assert_eq!(unzipped(vector(words).field_pair::<4>(at)), (field(4, at), field(4, at + 16)));
    }
    for at in [0, 8] {
        assert_eq!(vector(words).field::<8>(at + 16).to_array(), field(8, at + 16));
        assert_eq!(unzipped(vector(words).field_pair::<8>(at)), (field(8, at), field(8, at + 16)));
    }

    // The extremes are where a 16-bit sum of two products would saturate.
    for signed in [[127i8; 4], [-128; 4], [1, -2, 3, 50]] {
        let expected = |bias: i32| {
            words.map(|word| {
                (0..4).map(|i| (i32::from(word.to_le_bytes()[i]) - bias) * i32::from(signed[i])).sum::<i32>()
            })
        };
        let wide =
            |first: usize| vector([bytemuck::cast([signed[first], signed[first + 2]].map(i16::from)); LANES]);
        let sums = simd.zero().dot_words(vector(words), 0, wide(0)).dot_words(vector(words), 1, wide(1));
        assert_eq!(sums.to_array().map(|sum| sum.to_bits() as i32), expected(0));
        if S::BYTE_DOT {
            let sums = simd.dot_bytes(simd.zero(), vector(words), vector([bytemuck::cast(signed); LANES]));
            assert_eq!(sums.to_array().map(|sum| sum.to_bits() as i32), expected(S::ISA.byte_dot_bias()));
        }
    }
}

#[test]
fn codes_are_read_and_multiplied_exactly() {
    for token in Token::available() {
        select_exact!(token, |simd| simd.vectorize(|| integers(simd)));
    }
}

fn rounds_like_half<T: Float>(token: Token) {
    // Every upper half, with lower halves on both sides of each format's ties.
    let lows = [0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff];
    let inputs: Vec<f32> =
        (0..=0xffff).flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low))).collect();
    let mut outputs = vec![T::zeroed(); inputs.len()];
    let (from, to) = (Span::from(&inputs[..]), SpanMut::from(&mut outputs[..]));
    dispatch!(token, |simd| for at in (0..from.len()).step_by(LANES) {
        to.store(simd, at, from.load(simd, at));
    });
    for (x, got) in inputs.into_iter().zip(outputs.into_iter().map(T::widen)) {
        let right =
            got == T::narrow(x).widen() || (x.is_nan() && got.is_nan()) || (x.is_subnormal() && got == 0.0);
        assert!(right, "{} rounds {x:e} to {got:e}", token.isa());
    }
}

#[test]
fn stores_round_to_nearest_even() {
    Token::available().for_each(rounds_like_half::<f16>);
    Token::available().for_each(rounds_like_half::<bf16>);
}

#[test]
fn spans_touch_only_their_own_elements() {
    for (token, len) in Token::available().flat_map(|token| (0..=LANES).map(move |len| (token, len))) {
        let mut memory = [bf16::ONE; 2 * LANES];
        let span = SpanMut::from(&mut memory[..len]);
        let loaded = dispatch!(token, |simd| {
            let loaded = span.load(simd, 0) + span.load(simd, 2 * LANES);
            span.store(simd, 0, simd.splat(2.0));
            loaded.to_array()
        });
        assert_eq!(loaded, from_fn(|i| f32::from(i < len)));
        assert_eq!(memory.map(bf16::to_f32), from_fn(|i| if i < len { 2.0 } else { 1.0 }));
    }
}

#[test]
fn names_are_read_as_people_type_them() {
    assert_eq!(" AVX-512_BF16\r".parse(), Ok(Isa::Avx512Bf16));
    let error = "sse9".parse::<Isa>().unwrap_err().to_string();
    assert!(error.contains("\"sse9\"") && error.contains("avx2"), "{error}");
}
