#!/bin/sh
# Compiles the kernels beside this file for one SoC, and puts them in the installed tree's op_api/lib.
set -eu
library=
flags=
case $(printf %s "${1-}" | tr '[:upper:]' '[:lower:]') in
# @CASES@
*) echo "usage: sh compile.sh @SOCS@" >&2 && exit 2 ;;
esac

toolkit=$(cd -- "${ASCEND_HOME_PATH:?must name a CANN toolkit}" && pwd)
cd -- "$(dirname -- "$0")"
target=../../../../../op_api/lib/$library
places='@COMPILERS@'
for place in $places; do
    [ -x "$toolkit/$place" ] || continue
    trap 'rm -f -- "$target.part"' EXIT
    # Releases of the compiler differ in the flag that names a SoC, so each is tried.
    for flag in $flags; do
        "$toolkit/$place" "$flag" "$@" "-L$toolkit/lib64" -lascendcl -o "$target.part" || continue
        mv -- "$target.part" "$target"
        exit
    done
    echo "error: $toolkit/$place could not compile the kernels with any of: $flags" >&2
    exit 1
done
echo "error: $toolkit has no compiler: none of $places" >&2
exit 1
