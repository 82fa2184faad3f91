// The model as the tests reach it.
#pragma once

#include "rust/cxx.h"

struct Launched;

void install(rust::Str variant);
rust::Vec<rust::String> take_calls();
rust::Vec<Launched> take_launches();
rust::String last_fault();
void run_all_streams();
void set_garbage(uint8_t byte);
size_t allocations();
