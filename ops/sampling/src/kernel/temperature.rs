//! Dividing by any temperature in `f32`.

/// Three factors that multiply to `1 / temperature`. The outer two are powers of two, and 1 at any usual temperature.
#[derive(Clone, Copy)]
pub(super) struct InverseTemperature {
    /// Applies to two logits before one is taken from the other.
    pub(super) prescale: f32,
    pub(super) factor: f32,
    pub(super) postscale: f32,
}

impl InverseTemperature {
    pub(super) fn new(temperature: f64) -> Self {
        const HUGE: f64 = (1u128 << 64) as f64;
        // At a huge temperature, logits count even if their difference overflows. At a tiny one, its inverse overflows.
        let prescale = if temperature >= HUGE { HUGE.recip() } else { 1.0 };
        let postscale = if temperature <= HUGE.recip() { HUGE } else { 1.0 };
        // A greater factor would change no weight, and an infinite one would turn the greatest logit into NaN.
        let factor = ((temperature * prescale * postscale).recip() as f32).min(f32::MAX);
        Self { prescale: prescale as f32, factor, postscale: postscale as f32 }
    }
}
