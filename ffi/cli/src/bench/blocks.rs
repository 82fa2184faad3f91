//! Timing GGUF's formats. Nothing here quantises to them, so random blocks take the place of each weight.

use anyhow::{Context as _, Result, bail, ensure};
use opwright::{BlockFormat, Context, Draw, Layout, Tensor, Value};

use super::packing::Packing;
use crate::call::{Call, find_operator, is_weight, names};

/// The block format that `quant` names among these options of `pack`. The call's weights must fit it.
pub fn format(options: &[String], call: &Call) -> Result<Option<BlockFormat>> {
    let quant = options.iter().find_map(|option| option.strip_prefix("quant=")).unwrap_or("none");
    let Ok(format) = quant.parse::<BlockFormat>() else {
        if !names(quant, "none")
            && let Err(error) = find_operator("pack")?.params[1].choice::<Layout>(quant)
        {
            let formats: Vec<_> = BlockFormat::ALL.iter().map(|format| format.name()).collect();
            bail!("{error}; the block formats are {}", formats.join(", "));
        }
        return Ok(None);
    };
    find_operator("pack_blocks")?;
    ensure!(options.len() == 1, "group_size: {} has groups of its own", format.name());
    for (param, value) in call.definition.params.iter().zip(call.layouts()) {
        for weight in value.tensors().iter().filter(|_| is_weight(param)) {
            fits(format, weight).context(param.name)?;
        }
    }
    Ok(Some(format))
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

impl Packing for BlockFormat {
    fn quant(&self) -> Option<&'static str> {
        Some(self.name())
    }

    fn pack(&self, weight: &Tensor, draw: &mut Draw, context: &Context) -> Result<Tensor> {
        let blocks = self.random_blocks(draw, weight.shape());
        let pack_blocks = find_operator("pack_blocks")?;
        let args = vec![Value::Tensor(blocks.view()), Value::Choice(self.name())];
        Ok(pack_blocks.call(context, &pack_blocks.with_defaults(args)?)?.remove(0))
    }
}
