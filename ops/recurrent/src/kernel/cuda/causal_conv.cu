// The causal convolution. A thread has one channel of a *chunk* of one sequence's tokens: a single token in variant 1,
// which decodes. The thread with the first chunk also takes any other whose taps reach the state, and writes the new
// states. No other thread touches them, so they are updated in place.
#include <ow/activations.cuh>

#include "batch.cuh"
#include "strided.cuh"

namespace {

// Taps whose inputs are loaded together, and elements of a state that are.
constexpr int BATCH = 4;

// One channel of one sequence. A *position* counts from its first token, and is negative in the state.
template <class T>
struct Channel {
    const ConvParams& p;
    const Sequence& sequence;
    u32 channel;
    const u8* x;
    // Where position 0 would be in the state, or null for a state of zeros.
    const u8* state_origin;

    OW_DEVICE Channel(const ConvParams& p, const Sequence& sequence, u32 channel)
        : p(p), sequence(sequence), channel(channel), x(address(p.x, sequence.start, channel)) {
        bool has_state = sequence.initial_slot != NO_SLOT && !sequence.is_poisoned;
        state_origin = has_state ? address(p.states, sequence.initial_slot, channel, p.history) : nullptr;
    }

    OW_DEVICE T token_input(i32 position) const { return *reinterpret_cast<const T*>(x + position * p.x.strides[0]); }

    OW_DEVICE T input(i32 position) const {
        if (position >= 0) return position < i32(sequence.len) ? token_input(position) : T{};
        return state_origin ? *reinterpret_cast<const T*>(state_origin + position * p.states.strides[2]) : T{};
    }

    // Writes the outputs from position `first` on. Taps are added oldest first, however many tokens there are.
    template <int TOKENS>
    OW_DEVICE void convolve(i32 first, bool is_spare) const {
        f32 sums[TOKENS];
        f32 bias = number_at(p.bias, channel);
        OW_UNROLL
        for (f32& sum : sums) sum = bias;
        _Pragma("unroll 1") for (i32 first_tap = 0; first_tap < p.taps; first_tap += BATCH) {
            constexpr int WINDOW = TOKENS + BATCH - 1;
            i32 oldest = first - (p.taps - 1) + first_tap;
            T window[WINDOW];
            if (oldest >= 0 && oldest + WINDOW <= i32(sequence.len)) {
                OW_UNROLL
                for (int i = 0; i < WINDOW; i++) window[i] = token_input(oldest + i);
            } else {
                OW_UNROLL
                for (int i = 0; i < WINDOW; i++) window[i] = input(oldest + i);
            }
            i32 taps_left = p.taps - first_tap;
            f32 weights[BATCH];
            const u8* from = address(p.weight, channel, first_tap);
            AnyPack<BATCH>::load(from, p.weight.dtype, p.weight.strides[1], taps_left).widen_to(weights, p.weight.dtype);
            OW_UNROLL
            for (int tap = 0; tap < BATCH; tap++) {
                if (tap >= taps_left) break;
                OW_UNROLL
                for (int i = 0; i < TOKENS; i++) sums[i] = fmaf(weights[tap], widen(window[i + tap]), sums[i]);
            }
        }
        activate_all<RELU2>(p.activation, sums);
        u8* out = address(p.out, sequence.start + first, channel);
        OW_UNROLL
        for (int i = 0; i < TOKENS; i++) {
            f32 result = sequence.is_poisoned ? NOT_A_NUMBER : is_spare ? 0 : sums[i];
            if (first + i < i32(sequence.len)) *reinterpret_cast<T*>(out + i * p.out.strides[0]) = narrow<T>(result);
        }
    }

    // Stores the inputs before position `end`, which must be no less than the last time. The slot may be the one that
    // is being read, as each input moves towards the start. So it is the one to read from now on.
    OW_DEVICE void save(i32 slot, i32 end) {
        if (slot == NO_SLOT) return;
        u8* origin = address(p.states, slot, channel, p.history - end);
        _Pragma("unroll 1") for (i32 first = end - p.history; first < end; first += BATCH) {
            T inputs[BATCH];
            OW_UNROLL
            for (int i = 0; i < BATCH; i++) inputs[i] = sequence.is_poisoned ? narrow<T>(NOT_A_NUMBER) : input(first + i);
            OW_UNROLL
            for (int i = 0; i < BATCH; i++) {
                if (first + i < end) *reinterpret_cast<T*>(origin + (first + i) * p.states.strides[2]) = inputs[i];
            }
        }
        state_origin = origin;
    }

    OW_DEVICE void save_states() {
        for (u32 i = 0; p.batch.token_slots.slots.data && i < sequence.len; i++) {
            save(slot_or_none(p.batch, token_slot_entry(p.batch, sequence.start + i)), i + 1);
        }
        save(sequence.final_slot, sequence.len);
    }
};

template <class T, int DECODES>
struct CausalConv : Independent {
    using Params = ConvParams;
    static constexpr int THREADS = CONV_THREADS, BLOCKS = DECODES ? 8 : 4, TOKENS = DECODES ? 1 : CONV_TOKENS;

    static OW_DEVICE void run(const Params& p, Shared&) {
        Quotient place = divide(blockIdx.x, div_ceil<u32>(p.channels, THREADS));
        u32 chunk = place.whole;
        Sequences sequences(p.batch);
        // This numbering leaves each sequence enough chunks, and at least one.
        auto first_chunk = [&](u32 index) { return p.batch.has_ends ? sequences[index].start / TOKENS + index : index; };
        auto has_begun = [&](u32 index) { return first_chunk(index) <= chunk; };
        u32 index = p.batch.has_ends ? last_sequence_that(p.batch, has_begun) : chunk;
        Sequence sequence = sequences[index];
        i32 first = (chunk - first_chunk(index)) * TOKENS;
        u32 channel_index = place.rest * THREADS + threadIdx.x;
        if (channel_index >= p.channels || (first > 0 && first < p.taps - 1)) return;

        Channel<T> channel(p, sequence, channel_index);
        bool is_spare = index == p.batch.sequences;
        i32 end = least<i32>(sequence.len, greatest(first + 1, p.taps - 1));
        for (i32 position = first; position < end; position += TOKENS) channel.template convolve<TOKENS>(position, is_spare);
        if (first == 0 && !is_spare) channel.save_states();
    }
};

}  // namespace

OW_KERNEL(causal_conv) { return float_entry<CausalConv, 2>(dtype, variant); }
