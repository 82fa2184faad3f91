# shellcheck shell=bash
# The installer under dash and BusyBox, and on full and noexec mounts. On Debian it needs busybox, dash, mount and util-linux.
need cc:gcc c++:g++ objcopy:binutils busybox:busybox dash:dash mount:mount unshare:util-linux
unshare --map-root-user --mount true || { echo "error: this suite needs a kernel that lets this user have a mount namespace" >&2 && exit 1; }
bundle_tests system::
