# shellcheck shell=bash
# C++ programs built against an installed bundle.
need cc:gcc c++:g++ objcopy:binutils
build_tools
bundle_tests cpp::
