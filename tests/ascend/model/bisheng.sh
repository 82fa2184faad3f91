#!/bin/sh
# Stands where a toolkit has its compiler: it takes that command line, and builds the kernels for the model.
set -eu
toolkit=$(dirname -- "$0")/..
soc=
for argument; do
    shift
    case $argument in
    --npu-soc=*) soc=${argument#*=} ;;
    *.asc) set -- "$@" -x c++ "$argument" -x none ;;
    -O2) set -- "$@" -O1 ;;
    *) set -- "$@" "$argument" ;;
    esac
done
[ -n "$soc" ] || { echo "bisheng: no --npu-soc" >&2 && exit 1; }
exec c++ -Wall -Wextra -Werror -fno-strict-aliasing "-I$toolkit/include" "$@" -Wl,-z,defs
