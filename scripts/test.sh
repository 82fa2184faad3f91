#!/usr/bin/env bash
# Runs test suites. The default ones need only Rust, a C++ compiler and Python, and set up the rest under target/.
#
# A suite is the file scripts/suites/NAME.sh. Its second line says what it does. It runs from the
# root of the workspace, stops at its first failure, and may call what suite-helpers.sh defines.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."

# .ci/run names these too.
default_suites=(lint rust c cpp installer python)

all_suites() {
    printf '%s\n' "${default_suites[@]}"
    basename -s .sh scripts/suites/*.sh | grep -vxF "$(printf '%s\n' "${default_suites[@]}")"
}

usage() {
    echo "Usage: scripts/test.sh [SUITE | default | all]...   (default: ${default_suites[*]})"
    for suite in $(all_suites); do
        printf '  %-10s %s\n' "$suite" "$(sed -n '2s/^# //p' "scripts/suites/$suite.sh")"
    done
}

suites=()
for name in "${@,,}"; do
    case $name in
    -h | --help) usage && exit ;;
    default) suites+=("${default_suites[@]}") ;;
    all) mapfile -t -O "${#suites[@]}" suites < <(all_suites) ;;
    *)
        [[ $name != */* && -f scripts/suites/$name.sh ]] || { echo "error: no suite is named '$name'" && usage && exit 2; } >&2
        suites+=("$name")
        ;;
    esac
done
((${#suites[@]})) || suites=("${default_suites[@]}")

results=() status=0
for suite in "${suites[@]}"; do
    echo "=== $suite"
    start=$SECONDS
    # A process of its own: inside an `if`, a subshell would ignore `set -e`.
    if bash -euo pipefail -c "source scripts/suite-helpers.sh; source scripts/suites/$suite.sh"; then
        result=ok
    else
        result=FAILED status=1
    fi
    results+=("$(printf '%-10s %-6s %4d s' "$suite" "$result" $((SECONDS - start)))")
done
printf '%s\n' "=== summary" "${results[@]}"
exit "$status"
