//! Definitions, argument checks and sample cases.

pub(crate) mod ffn;
pub(crate) mod gated_ffn;

/// Rows, H and I. The engine's own edges are `linear`'s to test; these move I around the panels that
/// gate and up columns share, and the rows across each route.
const SAMPLE_SHAPES: [(usize, usize, usize); 11] = [
    (0, 4, 8),
    (2, 5, 0),
    (1, 1, 1),
    (1, 64, 96),
    (3, 33, 15),
    // Every block format fits the weights up, and then the weight down.
    (2, 256, 3),
    (4, 5, 256),
    (6, 18, 16),
    (7, 20, 49),
    (14, 67, 40),
    (53, 24, 80),
];
