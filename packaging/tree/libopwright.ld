/* A linker script: -lopwright links both shared libraries, or libopwright.a in a static link. */
INPUT(-lcust_opapi -lopwright_runtime)
