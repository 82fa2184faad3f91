//! What becomes of a call's weights before it is timed.

use anyhow::{Context as _, Result, bail, ensure};
use opwright::{BlockFormat, Context, Draw, Layout, Tensor, Value};

use crate::call::{Call, Packer, find_operator, is_weight, names};

pub enum Packing {
    /// `pack` keeps or quantises their values.
    Values(Packer),
    /// Random blocks of the same shape take their place, since nothing here quantises to these formats.
    Blocks(BlockFormat),
}

impl Packing {
    /// `options` are those of `pack`, but that `quant` may also name a block format.
    pub fn new(options: &[String], call: &Call) -> Result<Self> {
        let quant = options.iter().find_map(|option| option.strip_prefix("quant=")).unwrap_or("none");
        let Ok(format) = quant.parse::<BlockFormat>() else {
            if !names(quant, "none")
                && let Err(error) = find_operator("pack")?.params[1].choice::<Layout>(quant)
            {
                let formats: Vec<_> = BlockFormat::ALL.iter().map(|format| format.name()).collect();
                bail!("{error}; the block formats are {}", formats.join(", "));
            }
            return Ok(Self::Values(Packer::new(options)?));
        };
        ensure!(options.len() == 1, "group_size: {} has groups of its own", format.name());
        for (param, value) in call.definition.params.iter().zip(call.layouts()) {
            for weight in value.tensors().iter().filter(|_| is_weight(param)) {
                fits(format, weight).context(param.name)?;
            }
        }
        Ok(Self::Blocks(format))
    }

    pub fn quantises(&self) -> bool {
        match self {
            Self::Values(packer) => packer.quant().is_some(),
            Self::Blocks(_) => true,
        }
    }

    pub fn multiplies_integers(&self) -> bool {
        match self {
            Self::Values(packer) => matches!(packer.quant(), Some("w8a8" | "w4a8")),
            Self::Blocks(_) => true,
        }
    }

    pub fn pack(&self, weight: &Tensor, draw: &mut Draw, context: &Context) -> Result<Tensor> {
        match self {
            Self::Values(packer) => packer.pack(weight, context),
            Self::Blocks(format) => {
                let blocks = format.random_blocks(draw, weight.shape());
                let pack_blocks = find_operator("pack_blocks")?;
                let args = vec![Value::Tensor(blocks.view()), Value::Choice(format.name())];
                Ok(pack_blocks.call(context, &pack_blocks.with_defaults(args)?)?.remove(0))
            }
        }
    }
}

fn fits(format: BlockFormat, weight: &Layout) -> Result<()> {
    let name = format.name();
    let values = format.block_values();
    ensure!(weight.dtype().is_float(), "it is packed already, so it cannot become {name}");
    ensure!(
        weight.width().is_multiple_of(values),
        "{name} needs a K that is a multiple of {values}, got {weight}"
    );
    Ok(())
}
