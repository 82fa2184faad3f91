//! The prologue of multi-head latent attention.

operators! {}
