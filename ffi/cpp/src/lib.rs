//! `libopwright.a`: the runtime, the operators' C functions and the bridge to C++.
//!
//! They share one archive because two Rust static libraries do not link together, and a shared
//! library would not export the bridge's C++ symbols.
//!
//! ```cpp
//! #include <opwright.hpp>
//!
//! const auto x = opwright::Tensor::from<float>({1, 2}, {2});
//! const std::vector<float> doubled = opwright::add(x, x).to_vector<float>();
//! ```

#[cfg(feature = "bridge")]
mod bridge;
#[cfg(feature = "bridge")]
mod call;
#[cfg(feature = "bridge")]
mod error;
#[cfg(feature = "bridge")]
mod program;
#[cfg(feature = "bridge")]
mod tensor;

// A crate that nothing names is not linked.
use cust_opapi as _;
use opwright_runtime as _;
