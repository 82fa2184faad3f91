//! The ways in which a case is changed.

use opwright::{DType, Kind, Value};

use super::{Case, Dice, Operand};

/// Around the sizes of vectors, tiles and blocks, and then around the limits of integers.
pub const EXTENTS: [usize; 28] = [
    0,
    1,
    2,
    3,
    5,
    6,
    7,
    8,
    12,
    13,
    15,
    16,
    17,
    31,
    32,
    33,
    47,
    49,
    63,
    64,
    65,
    127,
    129,
    193,
    (1 << 31) - 1,
    1 << 32,
    1 << 45,
    1 << 62,
];
/// For attributes, and for the ids and lengths inside tensors.
pub const INTEGERS: [i64; 16] =
    [0, 1, 2, 3, 4, 16, 100, 65_536, -1, -2, -100, (1 << 31) - 1, -(1 << 31), 1 << 32, i64::MAX, i64::MIN];
/// For attributes. They stay clear of where an f32 sum would overflow, which the references do not model.
const NUMBERS: [f64; 10] = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, 1e-12, 1e300, f64::INFINITY, f64::NAN];
/// For elements. The last two are subnormal in f16, and in the other types.
const SPECIAL: [f64; 7] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, 1e-7, -1e-40];

impl Case {
    /// `samples` are those of its operator.
    pub(super) fn change(&mut self, samples: &[Self], dice: &mut Dice) {
        match dice.below(16) {
            0..6 => self.resize(dice),
            6..9 => self.change_attribute(dice),
            9 => {
                let index = dice.below(self.args.len());
                self.args[index] = samples[dice.below(samples.len())].args[index].clone();
            }
            10..13 => self.change_tensor(dice, change_elements),
            13 => self.change_tensor(dice, |old, dice| old.broadcast_along(dice.below(old.shape.len()))),
            14 => self.change_tensor(dice, change_axis),
            _ => self.change_tensor(dice, |old, dice| {
                let mut new = old.clone();
                new.stored.dtype = dice.pick(DType::ALL);
                new
            }),
        }
    }

    /// Equal extents mostly stand for one size of the formula, so changing them together often keeps a call valid.
    fn resize(&mut self, dice: &mut Dice) {
        let extents: Vec<usize> = self.operands().flat_map(|operand| &operand.shape).copied().collect();
        let Some(&old) = extents.get(dice.below(extents.len())) else { return };
        let new = if dice.one_in(3) { dice.below(100) } else { dice.pick(&EXTENTS) };
        let (with_multiples, with_values) = (old > 1 && dice.one_in(2), dice.one_in(2));
        let extent = |n: usize| match n {
            _ if n == old => new,
            _ if with_multiples && n.is_multiple_of(old) => (n / old).saturating_mul(new),
            _ => n,
        };
        let integer = |n: i64| if with_values && n == old as i64 { new as i64 } else { n };
        self.replace(extent, integer);
    }

    /// Replaces every extent, and every integer among the attributes and the indices.
    pub fn replace(&mut self, extent: impl Fn(usize) -> usize + Copy, integer: impl Fn(i64) -> i64 + Copy) {
        for value in &mut self.args {
            *value = match &*value {
                Value::Int(n) => Value::Int(integer(*n)),
                Value::Ints(all) => Value::Ints(all.iter().copied().map(integer).collect()),
                other => other.map(|operand| {
                    let shape: Vec<_> = operand.shape.iter().copied().map(extent).collect();
                    let mut resized =
                        if shape == operand.shape { operand.clone() } else { operand.resized(shape) };
                    if matches!(resized.stored.dtype, DType::I32 | DType::I64) {
                        resized.stored.data.iter_mut().for_each(|n| *n = integer(*n as i64) as f64);
                    }
                    resized
                }),
            };
        }
    }

    fn change_attribute(&mut self, dice: &mut Dice) {
        let index = dice.below(self.args.len());
        let params = self.definition.params.iter().enumerate().cycle().skip(index).take(self.args.len());
        let mut attributes = params.filter(|(_, param)| param.kind.accepts().is_none());
        let Some((index, param)) = attributes.next().filter(|_| !dice.one_in(6)) else {
            self.args[index] = Value::Absent;
            return;
        };
        let nearby = |n: i64, dice: &mut Dice| {
            if dice.one_in(2) { dice.pick(&INTEGERS) } else { n.saturating_add(dice.pick(&[-1, 1])) }
        };
        self.args[index] = match (param.kind, &self.args[index]) {
            (Kind::Int | Kind::Count | Kind::Scalar, &Value::Int(n)) => Value::Int(nearby(n, dice)),
            (Kind::Int | Kind::Count, _) => Value::Int(dice.pick(&INTEGERS)),
            (Kind::Float | Kind::Scalar, _) => Value::Float(dice.pick(&NUMBERS)),
            (Kind::Bool, old) => Value::Bool(!matches!(old, Value::Bool(true))),
            (Kind::Choice(names), _) => Value::Choice(dice.pick(names)),
            (Kind::Ints, Value::Ints(old)) if !old.is_empty() && !dice.one_in(4) => {
                let (mut new, at) = (old.to_vec(), dice.below(old.len()));
                new[at] = nearby(old[at], dice);
                Value::Ints(new.into())
            }
            (Kind::Ints, _) => Value::Ints((0..dice.below(4)).map(|_| dice.pick(&INTEGERS)).collect()),
            (_, old) => old.clone(),
        };
    }

    fn change_tensor(&mut self, dice: &mut Dice, change: fn(&Operand, &mut Dice) -> Operand) {
        let (chosen, mut counter) = (dice.below(self.operands().count()), 0..);
        for value in &mut self.args {
            *value =
                value.map(|old| if counter.next() == Some(chosen) { change(old, dice) } else { old.clone() });
        }
    }
}

/// Sets an element, a short run or all of them.
fn change_elements(old: &Operand, dice: &mut Dice) -> Operand {
    let (mut new, len) = (old.clone(), old.stored.data.len());
    let (first, count) = if dice.one_in(6) { (0, len) } else { (dice.below(len), dice.pick(&[1, 1, 1, 40])) };
    let value = match old.stored.data.get(first) {
        _ if old.stored.dtype.is_float() => dice.pick(&SPECIAL),
        Some(integer) if dice.one_in(2) => integer + dice.pick(&[-1.0, 1.0]),
        _ => dice.pick(&INTEGERS) as f64,
    };
    new.stored.data.iter_mut().skip(first).take(count).for_each(|element| *element = value);
    new
}

/// Changes one tensor's shape alone, which seldom leaves a call valid.
fn change_axis(old: &Operand, dice: &mut Dice) -> Operand {
    let (mut shape, axis) = (old.shape.clone(), dice.below(old.shape.len()));
    match (dice.below(5), shape.get_mut(axis)) {
        (0, Some(extent)) => *extent = extent.saturating_add(1),
        (1, Some(extent)) => *extent = extent.saturating_sub(1),
        (2, Some(extent)) => *extent = dice.pick(&EXTENTS),
        (3, Some(_)) => _ = shape.remove(axis),
        _ => shape.insert(axis, dice.pick(&[1, 2])),
    }
    old.resized(shape)
}
