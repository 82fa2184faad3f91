#!/bin/sh
# Installs the tree under packages/, from a bundle or from a folder that one was extracted into.
if read -r line <"$0"; then case $line in '#!/bin/sh'?*) printf 'error: %s is damaged: its line ends were changed to CRLF\n' "$0" >&2; exit 2 ;; esac; fi # A carriage return is harmless here.
set -eu

die() {
    printf 'error: %s\n' "$1" >&2
    exit 1
}

# Runs a command, and sets log to its output. If it fails, the one message is "$1: the cause$2".
try() {
    failure=$1 hint=$2
    shift 2
    log=$({ export LC_ALL=C && "$@"; } 2>&1) && return
    case $log in
    *'quota exceeded'*) log='Disk quota exceeded' ;;
    *'No space left'* | *'Wrote only'* | *'short write'*) log='No space left on device' ;;
    esac
    log=${log%%'
'*}
    die "$failure${log:+: ${log##*: }}$hint"
}

# Sets folder to $1 with its leading ~ or ~user expanded, which a shell does not do after the = of an option.
expand_tilde() {
    folder=$1 name=${1%%/*}
    case $name in
    \~) home=${HOME-} ;;
    \~*[!A-Za-z0-9._-]* | \~[0-9-]*) home= ;;
    \~*) eval "home=$name" ;;
    *) return ;;
    esac
    case $home in /*) folder=$home${1#"$name"} ;; *) die "cannot find the home folder $name" ;; esac
}

for tool in chmod cp dirname id mkdir mktemp readlink rm uname cat; do
    command -v "$tool" >/dev/null || die "the tool $tool is missing"
done
here=$(dirname -- "$(readlink -f -- "$0")")

unset root
quiet='' for_all='' force='' join=''
while [ $# -gt 0 ]; do
    case $1 in
    --install-path=*) root=${1#*=} ;;
    --install-path)
        [ $# -gt 1 ] || die "--install-path needs a folder"
        root=$2
        shift
        ;;
    --install-for-all) for_all=$1 ;;
    --force) force=$1 ;;
    --join-cann) join=$1 ;;
    -q | --quiet) quiet=$1 ;;
    -h | --help) echo "Usage: install.sh [OPTION...]" && exec cat "$here/help.info" ;;
    *) die "unknown option $1; see --help" ;;
    esac
    shift
done

set -- "$here"/packages/vendors/*/version.info
if [ $# -ne 1 ] || [ ! -f "$1" ]; then die "expected one tree in $here/packages/vendors"; fi
tree=${1%/*}
vendor='' version='' arch='' glibc=''
while IFS='=' read -r key value; do
    case $key in
    vendor) vendor=$value ;; version) version=$value ;; arch) arch=$value ;; glibc) glibc=$value ;;
    esac
done <"$1"

[ "$(uname -s) $(uname -m)" = "Linux $arch" ] || die "this bundle needs Linux $arch, found $(uname -s) $(uname -m)"
# BusyBox has no getconf, but glibc prints its version when it is run.
found=$({ getconf GNU_LIBC_VERSION || "/lib/$arch-linux-gnu/libc.so.6" || /lib64/libc.so.6; } 2>/dev/null) ||
    die "this bundle needs glibc $glibc, found no glibc"
found=${found#*release version } && found=${found#glibc 2.} && found=${found#2.} && found=${found%%[!0-9]*}
[ "${found:-0}" -ge "${glibc#2.}" ] || die "this bundle needs glibc $glibc, found 2.$found"

if [ "$join" ]; then
    [ -z "${root+given}" ] || die "--join-cann installs in ASCEND_OPP_PATH, so it takes no --install-path"
    root=${ASCEND_OPP_PATH-}
    [ -d "$root" ] || die "--join-cann needs ASCEND_OPP_PATH to be a folder, found '$root'"
    echo "warning: every process that uses this toolkit will load opwright's library ahead of CANN's." \
        "Unless it was built with --soc, it computes on host memory: given an NPU's addresses, it can crash or corrupt data." >&2
elif [ -z "${root+given}" ]; then
    if [ "$(id -u)" = 0 ]; then root=/opt/opwright; else root=${HOME:+$HOME/.local/opwright}; fi
fi
expand_tilde "$root"
root=$folder
case $root in
*:* | *'
'*) die "--install-path must hold no colon or line break, which search paths cannot express, found '$root'" ;;
/*) ;;
*) die "--install-path must be an absolute path, found '$root'" ;;
esac
if [ -z "$join" ] && [ -d "${ASCEND_OPP_PATH-}" ]; then
    existing=$root
    until [ -d "$existing" ]; do existing=$(dirname -- "$existing"); done
    case $(readlink -f -- "$existing")/ in
    "$(readlink -f -- "$ASCEND_OPP_PATH")"/*) die "$root is in ASCEND_OPP_PATH, where only --join-cann installs" ;;
    esac
fi

umask 022
vendors=${root%/}/vendors
try "cannot create $vendors" '' mkdir -p -- "$vendors"
trap 'exit 15' HUP INT TERM
installer=$tree/scripts/opwright-installer
# Where the bundle was unpacked may be mounted noexec.
if ! "$installer" probe 2>/dev/null; then
    try "cannot copy the files to $vendors" '' mktemp "$vendors/.opwright-installer.XXXXXX"
    copy=$log
    trap 'rm -f -- "$copy"' EXIT
    try "cannot copy the files to $vendors" '' cp -- "$installer" "$copy"
    installer=$copy
    chmod u+x -- "$installer"
    try "programs cannot run from $vendors" '; is it mounted noexec?' "$installer" probe
fi
"$installer" install "$tree" "$vendors" "$for_all" "$force" "$join" || exit 1

[ "$quiet" ] || printf '%s\n' "Installed $vendor $version in $vendors/$vendor" "Source its bin/set_env.bash to use it."
echo SUCCESS
