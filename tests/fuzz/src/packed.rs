//! A packed weight with a damaged header, shape or body, given to the operators that read one.

use opwright::{
    Context, DType, Draw, Layout, Quant, Serial, Tensor, View, embedding, grouped_linear, linear, pack,
    unpack,
};
use opwright_tests::cases::{Dice, EXTENTS, INTEGERS, MOST_ELEMENTS};
use opwright_tests::guarded::{Flush, Guarded};

const HEADER: usize = 64;

pub fn run(input: &[u8]) -> bool {
    let dice = &mut Dice::new(input);
    let cpu = Context::with_token(&Serial, dice.pick(&opwright_tests::tokens()));
    let (mut draw, groups) = (Draw::new(dice.pick(DType::FLOATS), 1), dice.pick(&[None, Some(1), Some(3)]));
    let (columns, inner) = (dice.below(40), dice.below(140));
    let weight = draw.floats(&groups.into_iter().chain([columns, inner]).collect::<Vec<_>>());
    let call = match dice.pick(&[None, Some(Quant::Int8), Some(Quant::Int4), Some(Quant::W8a8)]) {
        None => pack(&weight),
        Some(Quant::Int4) => pack(&weight).quant(Quant::Int4).group_size(dice.pick(&[32, 64, 128])),
        Some(quant) => pack(&weight).quant(quant),
    };
    let sound = call.run(&cpu).unwrap();

    let (mut shape, mut bytes) = (sound.shape().to_vec(), sound.as_bytes().to_vec());
    for _ in 0..dice.below(4) {
        damage(&mut shape, &mut bytes, dice);
    }
    let Ok(layout) = Layout::new(DType::U8, &shape) else { return false };
    if shape.iter().map(|&extent| extent.max(1)).product::<usize>() > MOST_ELEMENTS {
        return opwright::UNPACK.infer(&[opwright::Value::Tensor(layout)]).is_ok();
    }
    let mut memory = Guarded::new(layout.len(), dice.pick(&[Flush::End, Flush::Start, Flush::Odd]));
    memory.as_bytes_mut().iter_mut().zip(&bytes).for_each(|(to, from)| *to = *from);
    let packed = View::from_bytes(memory.as_bytes(), layout).unwrap();

    // Shape and header each say what is packed, so damage to only one of them must be noticed.
    let is_sound =
        [shape == sound.shape(), memory.as_bytes().get(..HEADER) == sound.as_bytes().get(..HEADER)];
    // A stack of one matrix has the bytes of that matrix.
    let unstacked =
        |shape: &[usize]| shape[usize::from(shape[0] == 1 && shape.len().is_multiple_of(2))..].to_vec();
    let is_alike = unstacked(&shape) == unstacked(sound.shape());
    let noticed = |result: opwright::Result<Tensor>| match result {
        Ok(result) => assert!(
            is_alike == is_sound[1] || result.is_empty() || packed.is_empty(),
            "{packed:?} gave {result:?}"
        ),
        Err(error) => assert_ne!(is_sound, [true; 2], "{error}"),
    };
    let (rows, unpacked) = (dice.pick(&[1, 7, 50]), unpack(packed).run(&cpu));
    let told =
        opwright::UNPACK.infer(&[opwright::Value::Tensor(layout)]).map_or(*weight, |layouts| layouts[0]);
    let x = draw.floats(&[rows, told.width()]);
    noticed(match *told.shape() {
        [groups, _, _] => {
            let ends = draw.tensor(DType::I32, &[groups], |_, group| ((group + 1) * rows / groups) as f64);
            grouped_linear(&x, packed, &ends).run(&cpu)
        }
        _ => linear(&x, packed).run(&cpu),
    });
    if let [columns @ (1..), _] = *told.shape() {
        let ids = draw.integers(DType::I32, &[rows], 0..columns as i64);
        noticed(embedding(&ids, packed).run(&cpu));
    }
    let accepted = unpacked.is_ok();
    noticed(unpacked);
    accepted
}

fn damage(shape: &mut Vec<usize>, bytes: &mut [u8], dice: &mut Dice) {
    let (axis, other, len) = (dice.below(shape.len()), dice.below(shape.len()), bytes.len());
    match dice.below(8) {
        0 if len > 0 => bytes[dice.below(HEADER)] = dice.below(256) as u8,
        1 if len > 0 => bytes[8 * dice.below(8)..][..8].copy_from_slice(&dice.pick(&INTEGERS).to_le_bytes()),
        2 => bytes
            .iter_mut()
            .skip(HEADER + dice.below(len))
            .take(256)
            .for_each(|byte| *byte = dice.pick(&[0xff, 0x7f, 0x80])),
        3 => shape[axis] = shape[axis].saturating_add_signed(dice.pick(&[-2, -1, 1, 2])),
        4 => shape[axis] = dice.pick(&EXTENTS),
        5 => shape.swap(axis, other),
        6 if shape.len() > 1 => _ = shape.remove(axis),
        _ => shape.insert(axis, 1),
    }
}
