#!/usr/bin/env bash
# Fuzzes under libFuzzer and AddressSanitizer, a target on each core.
#
#     scripts/fuzz.sh SECONDS [descriptors | packed | command | tree]...
#
# Each target's corpus and log stay in target/fuzz, and so does an input that fails. To run that one again:
#
#     cd target/fuzz && OPWRIGHT_FUZZ=TARGET ./fuzz FILE
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
[[ ${1-} =~ ^[1-9][0-9]*$ ]] || { sed -n '2,8s/^# \?//p' "$0" >&2 && exit 2; }
export seconds=$1
shift
(($#)) || set -- descriptors packed command tree

# shellcheck source=scripts/suite-helpers.sh
source scripts/suite-helpers.sh
program=$(sanitized address --package opwright-fuzz --package opwright-tests --features opwright-fuzz/libfuzzer --bin fuzz)
mkdir -p target/fuzz
cd target/fuzz
ln -sf "$program" fuzz

fuzz() {
    mkdir -p -- "$1"
    if OPWRIGHT_FUZZ=$1 setarch -R ./fuzz "$1" -max_total_time="$seconds" -max_len=2048 -timeout=60 -rss_limit_mb=4096 \
        -artifact_prefix="$1-" >"$1.log" 2>&1; then
        echo "$1: $(tail -1 "$1.log")"
    else
        tail -60 "$1.log" && return 1
    fi
}
export -f fuzz
# shellcheck disable=SC2016 # The inner shell expands it.
printf '%s\n' "${@,,}" | xargs --max-args 1 --max-procs "$(nproc)" bash -c 'fuzz "$1"' -
