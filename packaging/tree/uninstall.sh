#!/bin/sh
# Removes the files that were installed with this tree, wherever it is now. Edited ones are kept.
set -eu

case $* in
'' | -q | --quiet) ;;
*) echo "Usage: uninstall.sh" >&2 && exit 1 ;;
esac
scripts=$(dirname -- "$(readlink -f -- "$0")")
# With exec, no shell holds this file open, which on NFS would keep its folder from going.
exec "$scripts/opwright-installer" uninstall "$scripts/.."
