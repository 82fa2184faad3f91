/* Some programs for CANN include this header, and use nothing from it. */
#include <string.h>
