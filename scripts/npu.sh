#!/usr/bin/env bash
# On a machine with an Ascend NPU and CANN: builds a bundle, installs it in a folder of its own, checks every
# kernel against its reference, and keeps all that was printed as a report.
set -euo pipefail
[[ ${1:--} != -* ]] || { echo "Usage: scripts/npu.sh SOC [OPTION OF PACKAGING]..." >&2 && exit 2; }
root=$(dirname "$(readlink -f "$0")")/..
folder=$(readlink -m -- "${OPWRIGHT_REPORT:-$root/target/npu}")
mkdir -p "$folder"
cd "$root"

run() {
    echo "commit: $(git describe --always --dirty 2>&1)"
    echo "system: $(uname -srm)"
    echo "toolkit: $(readlink -m -- "${ASCEND_HOME_PATH:-/usr/local/Ascend}")"
    ! command -v npu-smi >/dev/null || npu-smi info || true
    local bundle tree
    bundle=$(cargo run --quiet --locked --package packaging -- --out "$folder" --soc "$@") || return
    sh "$bundle" --quiet --force --install-path "$folder" || return
    tree=$folder/vendors/$(sh "$bundle" --info | sed -n 's/^vendor=//p')
    "$tree/bin/opwright" check --device ascend
}

status=0
run "$@" 2>&1 | tee "$folder/report.txt" || status=$?
echo "The report is $folder/report.txt"
exit "$status"
