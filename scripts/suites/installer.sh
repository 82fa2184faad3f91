# shellcheck shell=bash
# Installing, upgrading and removing a real bundle, under hostile conditions.
need cc busybox dash unshare
bundle_tests installer::
