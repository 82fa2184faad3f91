//! The parts that kernels' parameters are made of. The C++ header is generated from this file.

/// A tensor with dense rows, as a kernel finds them. Axes that run on from each other are merged, so a
/// dense tensor has one and its rows are found with no division.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Rows {
    /// The address of the element at index zero, or 0 for an argument that is absent.
    pub data: u64,
    /// The code of the dtype.
    pub dtype: u32,
    /// How many axes lie above the rows. The outermost has no use for its extent.
    pub axes: u32,
    /// Bytes between the elements of a row: their size, or 0 where one is repeated.
    pub step: i64,
    /// Their extents, innermost first.
    pub extents: [u64; 7],
    /// Their strides, in bytes.
    pub strides: [i64; 7],
}

/// How a kernel reports a bad index in one argument: it stores the index and then these two tags.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Report {
    /// The address of the three words.
    pub words: u64,
    /// The address of the operator's `Definition`.
    pub definition: u64,
    /// The address of the argument's name and of what was expected.
    pub expectation: u64,
}

/// The driver's opaque description of a tensor, by which bulk copies find its elements.
#[repr(C, align(128))]
#[derive(Clone, Copy, Debug)]
pub struct TensorMap {
    /// The bytes of a `CUtensorMap`.
    pub words: [u64; 16],
}
