//! The launches of `summarise.cu` and `choose.cu`.

pub(crate) mod params;

use std::f64::consts::LN_2;

use opwright_core::gpu::Launcher;
use opwright_core::{Result, View, ViewMut, kernel};

use self::params::SampleParams;
use super::temperature::InverseTemperature;
use crate::Sample;
use crate::tiling::cuda::SampleTiling;

// A kernel reports the number of the row.
static BAD_LOGITS: [&str; 2] = ["logits", "a row with a finite logit, and without NaN or +inf"];
static BAD_RANDOM: [&str; 2] = ["random", "a row whose number is from 0 and below 1"];

pub(crate) fn sample(
    args: &Sample<View>,
    outputs: &mut [ViewMut],
    tiling: &SampleTiling,
    launcher: &Launcher,
) -> Result<()> {
    let logits = &args.logits;
    let InverseTemperature { prescale, factor, postscale } = InverseTemperature::new(args.temperature * LN_2);
    let params = SampleParams {
        logits: logits.into(),
        random: (&args.random).into(),
        ids: (&outputs[0]).into(),
        bad_logits: launcher.report(&BAD_LOGITS),
        bad_random: launcher.report(&BAD_RANDOM),
        summaries: launcher.address(tiling.summaries),
        rows: logits.rows() as u64,
        ids_width: outputs[0].width() as u64,
        vocabulary: logits.width() as u32,
        segments: tiling.segments as u32,
        top_k: if args.top_k < logits.width() { args.top_k as u32 } else { 0 },
        top_p: (args.top_p * 2f64.powi(32)) as u32,
        negligible_share: ((1.0 - args.top_p) / logits.width() as f64) as f32,
        min_p: args.min_p as f32,
        temperature: (args.temperature as f32).max(f32::MIN_POSITIVE),
        prescale,
        factor,
        postscale,
        greedy: args.is_greedy(),
        has_top_p: args.top_p < 1.0,
    };
    // SAFETY: the workspace has a summary for each segment of each row, and `ids` and `random` an element for each
    // row. The tiling has checked that a row's segments fit shared memory.
    unsafe {
        launcher.launch(kernel!(summarise), logits.dtype(), tiling.summarise, &params)?;
        launcher.launch(kernel!(choose), logits.dtype(), tiling.choose, &params)
    }
}
