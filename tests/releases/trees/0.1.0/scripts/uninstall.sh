#!/bin/sh
# Removes the files that were installed with this tree, wherever it is now.
set -eu

case $* in
'' | -q | --quiet) ;;
*) echo "Usage: uninstall.sh" >&2 && exit 1 ;;
esac
scripts=$(dirname -- "$(readlink -f -- "$0")")
"$scripts/opwright-installer" uninstall "$scripts/.."
echo SUCCESS
