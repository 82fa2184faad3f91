#!/bin/sh
# Stands where a toolkit has its compiler: it takes that command line, and builds the kernels for the model.
set -eu
toolkit=$(dirname -- "$0")/..
target=
for argument; do
    shift
    case $argument in
    --npu-arch=dav-2002 | --npu-arch=dav-2201 | --npu-arch=dav-3510 | --npu-soc=KirinX90) target=$argument ;;
    --npu-*) ;;
    *.asc) set -- "$@" -x c++ "$argument" -x none ;;
    -O2) set -- "$@" -O1 ;;
    *) set -- "$@" "$argument" ;;
    esac
done
[ -n "$target" ] || { echo "bisheng: no --npu-arch that it knows" >&2 && exit 1; }
exec c++ -Wall -Wextra -Werror -fno-strict-aliasing "-I$toolkit/include" "$@" -Wl,-z,defs
