# shellcheck shell=bash
# C programs built against an installed bundle.
need cc c++ pkg-config nm readelf
bundle_tests c::
