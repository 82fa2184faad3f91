# shellcheck shell=bash
# C++ programs built against an installed bundle.
need c++ cmake
bundle_tests cpp::
