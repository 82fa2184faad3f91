//! What the operators share: sequences that lie end to end, and the slots of their states.

use opwright_core::{Accepts, DType, Draw, Layout, Result, Tensor, ensure, expect};

/// The states of a scan. A call touches few of them, so they are never copied.
pub(super) const F32_STATES: Accepts = Accepts::dtypes(&[DType::F32]).any_strides().picked_by(&["slots"]);

/// The arguments that say whose each token is, and where states are read and written.
#[derive(Clone, Copy)]
pub(crate) struct Batch<T> {
    pub(crate) slots: T,
    pub(crate) ends: Option<T>,
    pub(crate) initial_slots: Option<T>,
    pub(crate) token_slots: Option<T>,
}

/// [`operator!`](opwright_core::operator), with the parameters of a [`Batch`] and the rules for them.
macro_rules! recurrent_operator {
    (
        $(#[doc = $doc:literal])+
        pub fn $name:ident -> $Args:ident, $DEFINITION:ident;
        formula: $formula:expr,
        required { $($required:tt)+ }
        optional { $($optional:tt)+ }
        $($rest:tt)+
    ) => {
        opwright_core::operator! {
            $(#[doc = $doc])+
            ///
            /// Sequences lie end to end, and tokens after the last one give zeros. A sequence with no tokens passes
            /// its initial state on to its slot. A token's bits depend neither on the batch nor on how its sequence
            /// is cut into calls.
            ///
            /// Sequences may share a slot that is only read. A slot that one writes may not be read or written by
            /// another: that is an error, as is a slot out of range, and nothing is written then. Within a sequence,
            /// the initial state is read first, and the later of two writes wins. No other slot is touched.
            ///
            /// A GPU finds such an error only as it runs. It gives that sequence NaN, as outputs and as states.
            pub fn $name -> $Args, $DEFINITION;
            formula: $formula,
            required {
                $($required)+
                /// `[B]`: the slot that gets each sequence's last state, or -1 for none.
                slots: tensor(opwright_core::INDEX),
            }
            optional {
                /// `[B]`: the tokens of each sequence and all before it. Without it, each has one.
                ends: tensor(opwright_core::INDEX),
                /// `[B]`: the slot of each sequence's initial state, or -1 for zeros. By default it is `slots`.
                initial_slots: tensor(opwright_core::INDEX),
                /// `[T]`: a slot that also gets the state after each token, or -1 for none. Speculative decoding goes on
                /// from that of the last accepted token.
                token_slots: tensor(opwright_core::INDEX),
                $($optional)+
            }
            $($rest)+
        }

        impl<T: Copy> $Args<T> {
            pub(crate) fn batch(&self) -> Batch<T> {
                let Self { slots, ends, initial_slots, token_slots, .. } = *self;
                Batch { slots, ends, initial_slots, token_slots }
            }
        }

        impl $Args<Tensor> {
            /// A sample call, which `call` makes from the batch's `slots`.
            fn with_batch(batch: Batch<Tensor>, call: impl FnOnce(Tensor) -> Self) -> Self {
                let Batch { slots, ends, initial_slots, token_slots } = batch;
                Self { ends, initial_slots, token_slots, ..call(slots) }
            }
        }
    };
}
pub(super) use recurrent_operator;

impl Batch<Layout> {
    pub(super) fn check(&self, tokens: usize) -> Result<()> {
        let [sequences] = expect::axes("slots", &self.slots, ["B"])?;
        let expected = || format!("one for each of the {tokens} tokens, as there is no `ends`");
        ensure!(self.ends.is_some() || sequences == tokens, Shape, "slots", expected(), self.slots);
        let lists = [
            ("ends", self.ends, sequences),
            ("initial_slots", self.initial_slots, sequences),
            ("token_slots", self.token_slots, tokens),
        ];
        for (name, list, len) in lists {
            list.map_or(Ok(()), |list| expect::shape(name, &list, &[len]))?;
        }
        Ok(())
    }
}

/// The heads that share each of `groups` must be equally many.
pub(super) fn check_groups(argument: &str, tensor: &Layout, heads: usize, groups: usize) -> Result<()> {
    let expected = || format!("a second axis that divides the {heads} heads");
    ensure!(heads.is_multiple_of(groups), Shape, argument, expected(), tensor);
    Ok(())
}

/// The batch of a sample call.
#[derive(Clone, Copy)]
pub(super) enum SampleBatch {
    /// So many sequences of one token, without `ends`.
    Decode(usize),
    /// One sequence of so many tokens.
    Prompt(usize),
    /// Every use of slots, with sequences that are empty and tokens that belong to none.
    Mixed,
}

impl SampleBatch {
    /// Returns T, S and the arguments.
    pub(super) fn draw(self, draw: &mut Draw) -> (usize, usize, Batch<Tensor>) {
        let mut list = |values: &[i64]| draw.indices(&[values.len()], values);
        let plain = |slots, ends| Batch { slots, ends, initial_slots: None, token_slots: None };
        match self {
            Self::Decode(sequences) => {
                let slots: Vec<_> = (1..=sequences as i64).rev().collect();
                (sequences, sequences + 1, plain(list(&slots), None))
            }
            Self::Prompt(tokens) => (tokens, 2, plain(list(&[1]), Some(list(&[tokens as i64])))),
            Self::Mixed => {
                let batch = Batch {
                    slots: list(&[3, 1, 4, -1, 2, 8, 9]),
                    ends: Some(list(&[4, 4, 6, 8, 8, 8, 9])),
                    initial_slots: Some(list(&[5, 0, -1, 0, 2, -1, 0])),
                    token_slots: Some(list(&[5, 3, 6, 6, -1, 4, -1, 7, -1, 0])),
                };
                (10, 11, batch)
            }
        }
    }
}
