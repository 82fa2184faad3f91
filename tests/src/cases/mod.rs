//! Calls that nobody wrote: an operator's own samples, changed at random and then judged.
//!
//! Nothing here knows any operator. A [`Case`] starts as a sample of a definition, and each change
//! may leave it valid or not. The property tests draw their changes from a seed, and the fuzzer from its input.

mod changes;
mod dice;
mod judge;
mod operand;

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};
use std::thread::{self, ThreadId};

use opwright::{DType, Definition, Draw, Value};

pub use self::changes::{EXTENTS, INTEGERS};
pub use self::dice::Dice;
pub use self::judge::Outcome;
pub use self::operand::{Operand, Placed, Strides};

/// A call with a larger tensor is planned, and not run.
pub const MOST_ELEMENTS: usize = 1 << 18;

/// One call, valid or not.
#[derive(Clone)]
pub struct Case {
    /// The operator.
    pub definition: &'static Definition,
    /// One for each parameter.
    pub args: Vec<Value<Operand>>,
}

impl Case {
    /// The samples of an operator in one floating type.
    pub fn samples(definition: &'static Definition, dtype: DType) -> &'static [Self] {
        // A sample's group serves one call at a time, so tests that run at once cannot share it.
        type Drawn = HashMap<(ThreadId, &'static str, DType), &'static [Case]>;
        static DRAWN: LazyLock<Mutex<Drawn>> = LazyLock::new(Mutex::default);
        DRAWN.lock().unwrap().entry((thread::current().id(), definition.name, dtype)).or_insert_with(|| {
            let samples = definition.samples(&mut Draw::new(dtype, 11));
            let args =
                samples.iter().map(|sample| sample.iter().map(|value| value.map(Operand::new)).collect());
            Vec::leak(args.map(|args| Self { definition, args }).collect())
        })
    }

    /// A sample of at most `elements` in all, if there is one, after a few changes.
    pub fn draw(definition: &'static Definition, elements: usize, dice: &mut Dice) -> Self {
        let dtypes = DType::FLOATS.iter().cycle().skip(dice.below(3)).take(3);
        let mut by_dtype = dtypes.map(|&dtype| Self::samples(definition, dtype));
        let samples = by_dtype.find(|samples| !samples.is_empty()).expect("every operator has samples");
        let from_any = samples.iter().cycle().skip(dice.below(samples.len())).take(samples.len());
        let size = |case: &&Self| {
            case.operands().map(|operand| operand.stored.data.len()).sum::<usize>().max(elements)
        };
        let mut case = from_any.min_by_key(size).unwrap().clone();
        for _ in 0..dice.pick(&[1, 1, 1, 2, 2, 3, 5]) {
            case.change(samples, dice);
        }
        case
    }

    /// Its tensors.
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.args.iter().flat_map(Value::tensors)
    }
}
