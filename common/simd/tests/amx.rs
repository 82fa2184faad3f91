//! The model of AMX, against results that were recorded on hardware and against the faults of the real thing.

use std::panic::catch_unwind;

use opwright_simd::amx::{Amx, Model, TileConfig, TileGuard, TileProduct};
use serde_json::Value;

fn replay(unit: impl Amx) {
    let recording: Value = serde_json::from_str(include_str!("amx.json")).unwrap();
    let cases = recording["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 43);
    for case in cases {
        let [m, n, k] = ["m", "n", "k"].map(|key| case[key].as_u64().unwrap() as usize);
        let [a, b, mut c, expected] = ["a", "b", "c", "out"].map(|key| -> Vec<u32> {
            case[key]
                .as_str()
                .unwrap()
                .split(' ')
                .map(|word| u32::from_str_radix(word, 16).unwrap())
                .collect()
        });
        let product = match case["op"].as_str().unwrap() {
            "tdpbf16ps" => TileProduct::Bf16,
            "tdpbssd" => TileProduct::SignedSigned,
            "tdpbsud" => TileProduct::SignedUnsigned,
            "tdpbusd" => TileProduct::UnsignedSigned,
            "tdpbuud" => TileProduct::UnsignedUnsigned,
            other => panic!("{other}"),
        };
        assert_eq!([a.len(), b.len(), c.len()], [m * k, k * n, m * n]);
        // SAFETY: the shapes fit each other, and are those of the arrays.
        unsafe {
            unit.set_config(&TileConfig::new(&[(m, 4 * n), (m, 4 * k), (k, 4 * n)]));
            unit.load::<0>(c.as_ptr().cast(), 4 * n);
            unit.load_streaming::<1>(a.as_ptr().cast(), 4 * k);
            unit.load::<2>(b.as_ptr().cast(), 4 * n);
            unit.multiply::<0, 1, 2>(product);
            unit.store::<0>(c.as_mut_ptr().cast(), 4 * n);
        }
        assert_eq!(c, expected, "{} of {}, {m} by {n} by {k}", case["op"], case["kind"]);
    }
}

fn guard_restores(unit: impl Amx) {
    for found in [TileConfig::new(&[(3, 8), (5, 64)]), TileConfig::default()] {
        // SAFETY: both are valid.
        unsafe { unit.set_config(&found) };
        let guard = TileGuard::new(unit);
        assert_eq!(unit.config(), TileConfig::FULL);
        drop(guard);
        assert_eq!(unit.config(), found);
    }
}

#[test]
fn the_model_has_the_recorded_bits_and_a_guard_restores_its_configuration() {
    replay(Model);
    guard_restores(Model);
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "it needs AMX; the suite `rust` runs it where there is some"]
fn so_does_the_hardware() {
    use opwright_simd::{Isa, MatrixUnit, Token};
    match Token::new(Isa::Amx).map(Token::matrix_unit) {
        Ok(Some(MatrixUnit::Amx(unit))) => {
            replay(unit);
            guard_restores(unit);
        }
        other => panic!("{}", other.unwrap_err()),
    }
}

/// The message with which the model stops `program` after it is given `config`.
fn fault(config: TileConfig, program: unsafe fn()) -> String {
    // SAFETY: the model panics where it is misused, and before it touches memory.
    let panic = catch_unwind(|| unsafe {
        Model.set_config(&config);
        program();
    });
    *panic
        .unwrap_err()
        .downcast()
        .or_else(|other| other.downcast::<&str>().map(|text| Box::new(text.to_string())))
        .unwrap()
}

#[test]
fn a_bad_configuration_is_a_general_protection_fault() {
    let mut reserved = TileConfig::FULL;
    reserved.reserved[13] = 1;
    for config in [
        reserved,
        TileConfig { palette: 2, ..TileConfig::FULL },
        TileConfig::new(&[(17, 64)]),
        TileConfig::new(&[(16, 68)]),
        TileConfig::new(&[(0, 64)]),
        TileConfig::new(&[(16, 0)]),
        TileConfig::new(&[(1, 4); 9]),
    ] {
        assert!(fault(config, || ()).starts_with("#GP"), "{config:?}");
    }
}

#[test]
fn a_missing_or_mismatched_tile_is_an_invalid_opcode() {
    use std::ptr::{null, null_mut};
    // SAFETY: each is run only where it faults first.
    let [zero, load, store, multiply, square]: [unsafe fn(); 5] = unsafe {
        [
            || Model.zero::<1>(),
            || Model.load::<1>(null(), 64),
            || Model.store::<1>(null_mut(), 64),
            || Model.multiply::<0, 1, 2>(TileProduct::Bf16),
            || Model.multiply::<0, 1, 1>(TileProduct::SignedUnsigned),
        ]
    };
    let mut cases =
        vec![(TileConfig::FULL, square), (TileConfig { start_row: 16, ..TileConfig::FULL }, load)];
    for config in [TileConfig::default(), TileConfig::new(&[(16, 64)])] {
        cases.extend([zero, load, store, multiply].map(|program| (config, program)));
    }
    cases.extend([load, store, multiply].map(|program| (TileConfig::new(&[(16, 62); 3]), program)));
    // The rows of C and A, the columns of C and B, and the depth of A and B.
    for shapes in
        [[(8, 64), (16, 64), (16, 64)], [(16, 32), (16, 64), (16, 64)], [(16, 64), (16, 32), (16, 64)]]
    {
        cases.push((TileConfig::new(&shapes), multiply));
    }
    for (config, program) in cases {
        assert!(fault(config, program).starts_with("#UD"), "{config:?}");
    }
}

#[test]
fn each_thread_has_its_own_tiles_and_configuring_clears_them() {
    let (_guard, mut words) = (TileGuard::new(Model), [7u32; 256]);
    assert_eq!(std::thread::spawn(|| Model.config()).join().unwrap(), TileConfig::default());
    // SAFETY: the array is a whole tile.
    unsafe {
        Model.load::<7>(words.as_ptr().cast(), 64);
        Model.set_config(&TileConfig::FULL);
        Model.store::<7>(words.as_mut_ptr().cast(), 64);
    }
    assert_eq!(words, [0; 256]);
}
