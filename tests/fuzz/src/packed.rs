//! A packed weight with a damaged header, shape or body, given to the operators that read one. It may have been
//! packed from any bytes, as GGUF's blocks.

use opwright::{
    BlockFormat, Context, DType, Draw, Layout, Quant, Serial, Tensor, View, embedding, grouped_linear,
    linear, pack, pack_blocks, unpack,
};
use opwright_tests::cases::{Dice, EXTENTS, INTEGERS, MOST_ELEMENTS};
use opwright_tests::guarded::{Flush, Guarded};

const HEADER: usize = 64;

pub fn run(input: &[u8]) -> bool {
    let dice = &mut Dice::new(input);
    let cpu = Context::with_token(&Serial, dice.pick(&opwright_tests::tokens()));
    let mut draw = Draw::new(dice.pick(DType::FLOATS), dice.below(256) as u64);
    let groups = dice.pick(&[None, Some(1), Some(3)]);
    let channels: Vec<_> = groups.into_iter().chain([dice.below(40)]).collect();
    let sound = match dice.below(5) {
        0 | 1 => of_floats(&channels, &cpu, &mut draw, dice),
        2 => of_codes(&channels, &cpu, &mut draw, dice),
        _ => match of_blocks(&channels, &cpu, &mut draw, dice) {
            Some(packed) => packed,
            None => return false,
        },
    };
    let weight = opwright::UNPACK.infer(&[opwright::Value::Tensor(*sound.layout())]).unwrap()[0];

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
        opwright::UNPACK.infer(&[opwright::Value::Tensor(layout)]).map_or(weight, |layouts| layouts[0]);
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

fn of_floats(channels: &[usize], cpu: &Context, draw: &mut Draw, dice: &mut Dice) -> Tensor {
    let weight = draw.floats(&[channels, &[dice.below(140)]].concat());
    let quant = Quant::ALL.get(dice.below(Quant::ALL.len() + 1)).copied();
    let group_size = dice.pick(&[None, Some(32), Some(64), Some(128)]);
    let takes_groups = quant.is_some_and(|quant| quant != Quant::Int8);
    pack(&weight).quant(quant).group_size(group_size.filter(|_| takes_groups)).run(cpu).unwrap()
}

/// Given codes. With scattered groups, the body ends in indices.
fn of_codes(channels: &[usize], cpu: &Context, draw: &mut Draw, dice: &mut Dice) -> Tensor {
    let inner = 32 * dice.below(10) + dice.pick(&[0, 0, 1, 31]);
    let group_size = dice.pick(&[32, 96, 128]);
    let codes = draw.integers(DType::U8, &[channels, &[inner]].concat(), 0..16);
    let per_group = [channels, &[inner.div_ceil(group_size)]].concat();
    let scales = draw.parameter(&per_group);
    let offsets = dice.one_in(2).then(|| draw.integers(DType::U8, &per_group, 0..16));
    let groups: Vec<_> = draw.permutation(inner).into_iter().map(|k| (k / group_size) as i64).collect();
    let groups = dice.one_in(2).then(|| draw.indices(&[inner], &groups));

    let mut call =
        pack(&codes).quant(dice.pick(&[Quant::W4a8, Quant::W8a8])).group_size(group_size).scales(&scales);
    if let Some(offsets) = &offsets {
        call = call.offsets(offsets);
    }
    if let Some(groups) = &groups {
        call = call.group_indices(groups);
    }
    call.run(cpu).unwrap()
}

/// Any bytes are blocks, if each row has a whole number of them.
fn of_blocks(channels: &[usize], cpu: &Context, draw: &mut Draw, dice: &mut Dice) -> Option<Tensor> {
    let format = dice.pick(BlockFormat::ALL);
    let spare = if dice.one_in(8) { dice.below(format.block_bytes()) } else { 0 };
    let width = dice.below(2 + 512 / format.block_values()) * format.block_bytes() + spare;
    let layout = Layout::new(DType::U8, &[channels, &[width]].concat()).unwrap();
    let mut memory = Guarded::new(layout.len(), dice.pick(&[Flush::End, Flush::Start, Flush::Odd]));
    memory.as_bytes_mut().fill_with(|| draw.below(256) as u8);
    // The fuzzer chooses the first bytes itself.
    let chosen = dice.below(64);
    memory.as_bytes_mut().iter_mut().take(chosen).for_each(|byte| *byte = dice.below(256) as u8);

    let result = pack_blocks(View::from_bytes(memory.as_bytes(), layout).unwrap(), format).run(cpu);
    assert_eq!(result.as_ref().err().map(|error| error.argument()), (spare > 0).then_some("blocks"));
    result.ok()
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
