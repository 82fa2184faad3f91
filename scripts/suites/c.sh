# shellcheck shell=bash
# C programs, and programs for CANN, built against an installed bundle.
need cc c++ pkg-config nm readelf
bundle_tests c:: cann::
