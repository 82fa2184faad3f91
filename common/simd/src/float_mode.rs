//! The floating-point mode, which each thread has for itself.

use std::marker::PhantomData;

/// Holds this thread in IEEE's default mode until it is dropped: rounding to nearest, with subnormal
/// numbers and without traps.
///
/// A host that flushes subnormals, as `torch.set_flush_denormal` does, changes only some of its threads.
/// A result would then depend on which thread took which task.
#[must_use]
pub struct DefaultFloatMode {
    /// The host's mode, if it is another.
    saved: Option<register::Bits>,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl DefaultFloatMode {
    /// Saves the thread's mode and sets the default.
    #[inline]
    pub fn enter() -> Self {
        let saved = Some(register::read()).filter(|bits| bits & register::CONTROL != register::DEFAULT);
        if saved.is_some() {
            register::write(register::DEFAULT);
        }
        Self { saved, _stays_on_its_thread: PhantomData }
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        if let Some(saved) = self.saved {
            register::write(saved);
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub(super) type Bits = u32;
    /// All but the flags that record past exceptions.
    pub(super) const CONTROL: Bits = 0xffc0;
    pub(super) const DEFAULT: Bits = 0x1f80;

    #[inline]
    pub(super) fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: it stores four bytes in `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    pub(super) fn write(bits: Bits) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub(super) type Bits = u64;
    pub(super) const CONTROL: Bits = Bits::MAX;
    pub(super) const DEFAULT: Bits = 0;

    #[inline]
    pub(super) fn read() -> Bits {
        let bits;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    pub(super) fn write(bits: Bits) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack, preserves_flags)) };
    }
}

/// torch cannot change the mode of other processors.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(super) type Bits = u32;
    pub(super) const CONTROL: Bits = Bits::MAX;
    pub(super) const DEFAULT: Bits = 0;

    pub(super) fn read() -> Bits {
        DEFAULT
    }

    pub(super) fn write(_: Bits) {}
}
