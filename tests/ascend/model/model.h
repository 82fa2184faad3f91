// A model of one AI core at a time. `kernel_operator.h` puts Ascend C's names on it.
//
// Instructions run at once and in order, but the model knows which pipe each is on, and which have been made to
// wait for which. Whatever the hardware would get wrong, or leaves open, is a `Fault`.
#pragma once

#include <cstdint>
#include <functional>

namespace model {

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;

enum Pipe { S, V, M, MTE1, MTE2, MTE3, FIX, PIPES };
enum Memory { UB, L1, L0A, L0B, L0C, MEMORIES };
enum class Position { VECIN, VECOUT, VECCALC, A1, B1, A2, B2, CO1, CO2 };
enum class Type { U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32 };
enum class Op { ADD, SUB, MUL, DIV, MIN, MAX, ABS, EXP, LOG, SQRT, FILL };
enum class KernelType { VECTOR, CUBE, MIXED, AI_CORE };

// A place in a buffer, for as long as its holder has that buffer.
struct Local {
    int buffer = -1;
    u32 lease = 0;
    u64 offset = 0;
    Type type = Type::U8;
};

// Rows that are `stride` bytes apart.
struct Rows {
    u64 count, bytes, local_stride, global_stride;
};

// Queues a kernel, which runs on each core in turn when the stream is next waited for.
void launch(const char* name, u32 cores, void* stream, std::function<void()> kernel);
// A kernel's first statement.
void declare(KernelType type);
u32 core_index();
bool is_cube_core();

// Flags between the cube core and the vector cores of a mixed kernel.
void set_cross_core_flag(Pipe pipe, u32 flag);
void wait_cross_core_flag(u32 flag);

int make_queue(Position from, Position to, u32 depth, u32 buffers, u32 bytes);
Local make_scratch(u32 bytes);
Local allocate(int queue);
void enqueue(int queue, Local tensor);
Local dequeue(int queue);
void release(int queue, Local tensor);

void set_flag(Pipe from, Pipe to);
void wait_flag(Pipe from, Pipe to);
// PIPES stands for all of them.
void barrier(Pipe pipe);

u8* scalar_local(Local at, bool writes);
u8* scalar_global(u64 address, u32 size, bool writes);
void flush_cache();

// `padded` is DataCopyPad, and otherwise it is DataCopy.
void move(Local local, u64 address, Rows rows, bool inward, bool padded);
// `b` is absent where there is a scalar instead.
void compute(Op op, Local to, Local a, Local b, double scalar, int64_t count);
void cast(Local to, Local from, bool named_rint, int64_t count);
void gather(Local to, Local from, Local offsets, u32 base, int64_t count);
void reduce(Op op, Local to, Local from, Local spare, int64_t count);
// Sets a bit for each element that is not `mark`, and replaces the elements whose bits are clear.
void compare_unequal(Local bits, Local from, float mark, int64_t count);
void select(Local to, Local bits, Local from, float otherwise, int64_t count);

// These take a repeat, which is 64 floats, every `stride` blocks.
void fill_repeats(Local to, float value, u64 lanes, u32 repeats, u32 stride);
// Each repeat of `x` meets one block of `blocks`, eight times over.
void compute_repeats(Op op, Local x, Local blocks, u32 repeats, u32 stride);
// Each block becomes one number, and the reverse.
void reduce_blocks(Op op, Local to, Local from, u32 repeats, u32 stride);
void broadcast_blocks(Local to, Local from, u32 repeats);

void load_nz(Local to, u64 address, u32 rows, u32 columns, u32 row_stride, u32 column_stride);
void load_fractals(Local to, Local from, u32 count, u32 stride, bool transposes);
// Transposes squares of f32. Each is two fractals, which end up `gap` others apart.
void load_squares(Local to, Local from, u32 count, u32 gap);
void multiply(Local c, Local a, Local b, u32 m, u32 n, u32 k, bool clears);
void fixpipe(u64 address, Local from, u32 rows, u32 columns, u32 from_stride, u32 to_stride);
void sums_to_ub(Local to, Local from, u32 fractals);

float widen(uint16_t bits, Type type);
// Faults unless the call's other parameters are the only ones that the model knows.
void expect_modelled(bool holds, const char* call);

}  // namespace model
