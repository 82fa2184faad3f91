# shellcheck shell=bash
# Installing, upgrading and removing a real bundle, under hostile conditions.
need cc:gcc c++:g++ nm:binutils objcopy:binutils
bundle_tests installer::
