//! Native Sparse Attention.

operators! {}
