// The 910B, the 910_93 and the KirinX90.
#pragma once

#if OW_MOVES_BYTES
#include "../bytes.h"
#else
#include "../arch22/blocks.h"
#endif
#include "../arch22/left.h"
#include "../fixpipe.h"
#include "../split.h"
