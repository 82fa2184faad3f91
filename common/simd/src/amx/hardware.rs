//! The real instructions, which have no stable intrinsics, and the permission to use them.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::sync::OnceLock;

use super::{Amx, Refusal, TileConfig, TileProduct};

/// Proof that this process may use the tiles.
#[derive(Clone, Copy, Debug)]
pub struct Hardware(());

static DETECTED: OnceLock<Option<Result<Hardware, Refusal>>> = OnceLock::new();

impl Hardware {
    /// `None` if the processor has no tiles. One request serves every thread, and the child of a `fork`.
    pub(crate) fn detect() -> Option<Result<Self, Refusal>> {
        /// AMX-BF16, AMX-TILE and AMX-INT8, in EDX of CPUID leaf 7.
        const FEATURES: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        /// The tiles' configuration and their data, in XCR0.
        const STATE: u64 = 1 << 17 | 1 << 18;
        *DETECTED.get_or_init(|| {
            if !is_x86_feature_detected!("xsave") || __cpuid_count(7, 0).edx & FEATURES != FEATURES {
                return None;
            }
            // SAFETY: XSAVE has been detected.
            if unsafe { _xgetbv(0) } & STATE != STATE {
                return Some(Err(Refusal::NotEnabled));
            }
            Some(request_permission().map(Hardware))
        })
    }

    /// Why [`Hardware::detect`] failed, if it has. This asks for nothing.
    pub(crate) fn refusal() -> Option<Refusal> {
        (*DETECTED.get()?)?.err()
    }
}

/// Linux saves the 8 KiB of tile data only for processes that have asked. In any other, a tile load is a SIGILL.
fn request_permission() -> Result<(), Refusal> {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: this request takes no pointer.
    if unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0 {
        return Ok(());
    }
    Err(match std::io::Error::last_os_error().raw_os_error().unwrap_or(0) {
        libc::ENOSPC => Refusal::SmallSignalStack,
        code => Refusal::Denied(code),
    })
}

/// One instruction, and eight NOPs. They cost nothing on an idle core. While its other hyperthread was busy, they
/// took a product of the 2 by 2 kernel from 34 ns to 21 on Sapphire Rapids.
macro_rules! paced {
    ($instruction:expr, $($operands:tt)*) => {
        asm!($instruction, ".rept 8", "nop", ".endr", $($operands)*, options(nostack, preserves_flags))
    };
}

impl Amx for Hardware {
    #[inline]
    fn config(self) -> TileConfig {
        let mut config = TileConfig::default();
        // SAFETY: `self` proves the instruction, which writes these 64 bytes.
        unsafe { asm!("sttilecfg [{}]", in(reg) &raw mut config, options(nostack, preserves_flags)) };
        config
    }

    #[inline]
    unsafe fn set_config(self, config: &TileConfig) {
        // SAFETY: `self` proves the instruction, and the caller vouches for the configuration.
        unsafe { asm!("ldtilecfg [{}]", in(reg) config, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn zero<const T: usize>(self) {
        // SAFETY: the caller vouches for the tile. The compiler keeps nothing of its own in one.
        unsafe { asm!("tilezero tmm{}", const T, options(nomem, nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn load<const T: usize>(self, from: *const u8, stride: usize) {
        // SAFETY: the caller vouches for the tile and its rows.
        unsafe {
            paced!("tileloadd tmm{}, [{} + {}]", const T, in(reg) from, in(reg) stride, options(readonly))
        }
    }

    #[inline(always)]
    unsafe fn load_streaming<const T: usize>(self, from: *const u8, stride: usize) {
        // SAFETY: the caller vouches for the tile and its rows.
        unsafe {
            paced!("tileloaddt1 tmm{}, [{} + {}]", const T, in(reg) from, in(reg) stride, options(readonly))
        }
    }

    #[inline(always)]
    unsafe fn store<const T: usize>(self, to: *mut u8, stride: usize) {
        // SAFETY: the caller vouches for the tile and its rows.
        unsafe { paced!("tilestored [{} + {}], tmm{}", in(reg) to, in(reg) stride, const T) }
    }

    #[inline(always)]
    unsafe fn multiply<const C: usize, const A: usize, const B: usize>(self, product: TileProduct) {
        macro_rules! run {
            ($name:literal) => {
                paced!(concat!($name, " tmm{}, tmm{}, tmm{}"), const C, const A, const B, options(nomem))
            };
        }
        // SAFETY: the caller vouches for the tiles.
        unsafe {
            match product {
                TileProduct::Bf16 => run!("tdpbf16ps"),
                TileProduct::SignedSigned => run!("tdpbssd"),
                TileProduct::SignedUnsigned => run!("tdpbsud"),
                TileProduct::UnsignedSigned => run!("tdpbusd"),
                TileProduct::UnsignedUnsigned => run!("tdpbuud"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On a processor without tiles the request really fails, which is how most machines can try a refusal.
    #[test]
    fn linux_grants_the_tiles_only_where_they_are_detected() {
        let answer = request_permission();
        assert_eq!(answer.is_ok(), matches!(Hardware::detect(), Some(Ok(_))));
        if let Err(refusal) = answer {
            let message = crate::IsaError::Refused(refusal).to_string();
            assert!(message.starts_with("this processor has amx, but Linux refused it"), "{message}");
        }
    }
}
