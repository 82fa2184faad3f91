//! Each instruction set's integer operations, against plain scalar code.

use std::array::from_fn;

use opwright_simd::{ByteProduct, IntSimd, Ints, LANES, Simd, Token, Vector, select_exact};

type Lanes = [i32; LANES];

/// The extremes of bytes, halves and words, and then arbitrary bits. Each seed has them in other lanes.
fn operand(seed: usize) -> Lanes {
    const EDGES: [u32; 8] =
        [0, !0, 0x8080_8080, 0x7f7f_7f7f, 0x8000_8000, 0x7fff_7fff, 0x8000_0000, 0x0100_0001];
    from_fn(|lane| {
        let arbitrary = 0x9e37_79b9_u32.wrapping_mul((seed * LANES + lane) as u32);
        *EDGES.get((lane + seed) % LANES).unwrap_or(&arbitrary) as i32
    })
}

fn ints<S: IntSimd>(simd: S, lanes: Lanes) -> S::Ints {
    simd.as_ints(simd.vector(bytemuck::cast(lanes)))
}

fn lanes<S: IntSimd>(simd: S, ints: S::Ints) -> Lanes {
    bytemuck::cast(simd.as_floats(ints).to_array())
}

fn halves(word: i32) -> [i16; 2] {
    bytemuck::cast(word)
}

fn bytes(word: i32, signed: bool) -> [i32; 4] {
    word.to_le_bytes().map(|byte| if signed { (byte as i8).into() } else { byte.into() })
}

/// Runs a generic function on every instruction set, with every pairing of the extremes.
macro_rules! everywhere {
    ($check:ident) => {
        for (token, seed) in Token::available().flat_map(|token| (0..LANES).map(move |seed| (token, seed))) {
            select_exact!(token, |simd| simd.vectorize(|| $check(
                simd,
                operand(0),
                operand(seed),
                operand(seed + 21)
            )));
        }
    };
}

#[test]
fn arithmetic_wraps_and_shifts_bring_in_what_they_say() {
    fn check<S: IntSimd>(simd: S, a: Lanes, b: Lanes, c: Lanes) {
        let [x, y, z] = [a, b, c].map(|operand| ints(simd, operand));
        let expect = |name: &str, got: S::Ints, lane: &dyn Fn(usize) -> i32| {
            assert_eq!(lanes(simd, got), from_fn(lane), "{name} on {}", S::ISA);
        };
        expect("splat", simd.splat_int(b[0]), &|_| b[0]);
        expect("+", x + y, &|i| a[i].wrapping_add(b[i]));
        expect("-", x - y, &|i| a[i].wrapping_sub(b[i]));
        expect("*", x * y, &|i| a[i].wrapping_mul(b[i]));
        expect("&", x & y, &|i| a[i] & b[i]);
        expect("|", x | y, &|i| a[i] | b[i]);
        expect("^", x ^ y, &|i| a[i] ^ b[i]);
        for bits in [0, 1, 8, 31] {
            expect("<<", y << bits, &|i| b[i] << bits);
            expect(">>", y >> bits, &|i| (b[i] as u32 >> bits) as i32);
            expect("shift_right_signed", y.shift_right_signed(bits), &|i| b[i] >> bits);
        }
        expect("signed_field", y.signed_field(8, 8), &|i| bytes(b[i], true)[1]);
        expect("mul_add_i16", x.mul_add_i16(y, z), &|i| {
            let [a, b, c] = [a[i], b[i], c[i]].map(halves);
            bytemuck::cast([0, 1].map(|half| a[half].wrapping_mul(b[half]).wrapping_add(c[half])))
        });
    }
    everywhere!(check);
}

#[test]
fn conversions_keep_each_lane_in_its_place() {
    fn check<S: IntSimd>(simd: S, _: Lanes, b: Lanes, c: Lanes) {
        let isa = S::ISA;
        assert_eq!(simd.to_floats(ints(simd, b)).to_array(), b.map(|lane| lane as f32), "{isa}");
        assert_eq!(lanes(simd, simd.as_ints(simd.compute_now(simd.as_floats(ints(simd, b))))), b, "{isa}");
        assert_eq!(ints(simd, b).low_bytes(), b.map(|lane| lane as u8), "{isa}");
        assert_eq!(lanes(simd, simd.widen_u8(b.map(|lane| lane as u8))), b.map(|lane| lane & 0xff), "{isa}");
        assert_eq!(
            lanes(simd, simd.widen_u16(b.map(|lane| lane as u16))),
            b.map(|lane| lane & 0xffff),
            "{isa}"
        );

        let codes = b.map(|lane| lane & 0x0f0f_0f0f);
        let table = c.map(|lane| lane as u8);
        let entries =
            codes.map(|lane| i32::from_le_bytes(lane.to_le_bytes().map(|code| table[usize::from(code)])));
        assert_eq!(lanes(simd, ints(simd, codes).look_up(table)), entries, "{isa}");
    }
    everywhere!(check);
}

#[test]
fn dot_products_are_exact() {
    fn check<S: IntSimd>(simd: S, a: Lanes, b: Lanes, c: Lanes) {
        let isa = S::ISA;
        let [x, y, z] = [a, b, c].map(|operand| ints(simd, operand));
        let of_halves: Lanes = from_fn(|i| {
            let products = [0, 1].map(|half| i32::from(halves(a[i])[half]) * i32::from(halves(b[i])[half]));
            products.into_iter().fold(c[i], i32::wrapping_add)
        });
        assert_eq!(lanes(simd, simd.dot_i16(z, x, y)), of_halves, "{isa}");
        if S::PRODUCT == ByteProduct::Pairs {
            return;
        }
        let of_bytes = |right: Lanes| -> Lanes {
            from_fn(|i| {
                let codes = bytes(a[i], S::PRODUCT == ByteProduct::SignedDot);
                (0..4).fold(c[i], |sum, k| sum.wrapping_add(codes[k] * bytes(right[i], true)[k]))
            })
        };
        assert_eq!(lanes(simd, simd.dot(z, x, y)), of_bytes(b), "{isa}");
        let words = b.first_chunk().unwrap();
        for index in 0..4 {
            assert_eq!(
                lanes(simd, simd.dot_word(z, x, words, index)),
                of_bytes([words[index]; LANES]),
                "{isa}"
            );
        }
    }
    everywhere!(check);
}

#[test]
fn products_of_pairs_do_not_saturate_within_their_range() {
    fn check<S: IntSimd>(simd: S, a: Lanes, b: Lanes, _: Lanes) {
        if S::PRODUCT != ByteProduct::Pairs {
            return;
        }
        let limit = |lanes: Lanes, byte: fn(u8) -> u8| {
            lanes.map(|lane| i32::from_le_bytes(lane.to_le_bytes().map(byte)))
        };
        let not_least = |byte: u8| (byte as i8).max(-127) as u8;
        let right = limit(b, not_least);
        let expected = |left: Lanes, signed: bool| -> Lanes {
            from_fn(|i| {
                let product = |k: usize| bytes(left[i], signed)[k] * bytes(right[i], true)[k];
                bytemuck::cast([0, 2].map(|k| i16::try_from(product(k) + product(k + 1)).unwrap()))
            })
        };
        let (unsigned, signed) = (limit(a, |byte| byte.min(129)), limit(a, not_least));
        let of_unsigned = ints(simd, unsigned).pair_products::<false>(ints(simd, right));
        let of_signed = ints(simd, signed).pair_products::<true>(ints(simd, right));
        assert_eq!(lanes(simd, of_unsigned), expected(unsigned, false), "{}", S::ISA);
        assert_eq!(lanes(simd, of_signed), expected(signed, true), "{}", S::ISA);
        let sums: Lanes = from_fn(|i| {
            bytemuck::cast([0, 1].map(|half| halves(a[i])[half].wrapping_add(halves(b[i])[half])))
        });
        assert_eq!(lanes(simd, ints(simd, a).add_i16(ints(simd, b))), sums, "{}", S::ISA);
    }
    everywhere!(check);
}
