#!/bin/sh
if [ -f "$0" ] && read -r line <"$0"; then case $line in '#!/bin/sh'?*) printf 'error: %s is damaged: its line ends were changed to CRLF; copy it again in binary mode\n' "$0" >&2; exit 2 ;; esac; fi; trap 'echo "error: the bundle is damaged or cut short" >&2; exit 2' EXIT #
checksum='@CHECKSUM@'
# An opwright bundle: this script, then a gzip tar. The checksum is the SHA-256 of the file without its third line.
# The second line ends in a comment, so that a carriage return is harmless there. The braces keep a cut-off script from running.
{
trap - EXIT
set -eu

die() {
    printf 'error: %s\n' "$1" >&2
    exit "${2:-1}"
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

for tool in cat gzip head mkdir mktemp mv rm sh sha256sum tail tar; do
    command -v "$tool" >/dev/null || die "the tool $tool is missing"
done
[ -f "$0" ] || die "a bundle reads its own file, so it cannot run from a pipe"
found=$({ head -n 2 <"$0" && tail -n +4 <"$0"; } | sha256sum) || die "sha256sum failed"
[ "${found%% *}" = "$checksum" ] || die "$0 is damaged or cut short: its SHA-256 checksum does not match" 2

unset CDPATH GZIP TAR_OPTIONS
payload() { tail -n '+@FIRST_LINE@' <"$0" | gzip -dc; }
untar() { payload | LC_ALL=C tar -f - "$@"; }

usage() {
    printf 'Usage: sh %s [OPTION...]\n\n' "$0"
    untar -xO help.info
    cat <<'END'

  --extract=DIR       Unpack into DIR and keep it. It still installs, without --noexec
  --noexec            Do not install
  --check             Only verify the checksum and the archive
  --info              Show the version, the platform and the operators
  --list              List the files
  -h, --help          Show this text
END
}

# Leaves install.sh's options in "$@".
action=install extract='' noexec='' quiet='' left=$#
while [ "$left" -gt 0 ]; do
    option=$1 left=$((left - 1))
    shift
    case $option in
    --extract | --install-path)
        [ "$left" -gt 0 ] || die "$option needs a folder"
        case $1 in -*) die "$option needs a folder, found $1" ;; esac
        option=$option=$1 left=$((left - 1))
        shift
        ;;
    esac
    case $option in
    -h | --help) usage && exit ;;
    --check | --info | --list) action=$option ;;
    --extract=) die "--extract needs a folder" ;;
    --extract=/*) extract=${option#*=} ;;
    --extract=\~*) expand_tilde "${option#*=}" && extract=$folder ;;
    --extract=*) extract=./${option#*=} ;;
    --noexec) noexec=1 ;;
    --nox11) ;;
    -q | --quiet) quiet=1 && set -- "$@" "$option" ;;
    --install-path=* | --install-for-all | --force | --join-cann) set -- "$@" "$option" ;;
    *) usage >&2 && die "unknown option $option" ;;
    esac
done

# Only plain files and folders, below the top. A tar that drops a leading / or .. says so, which fails too.
listing=$(untar -tv 2>&1) || die "the archive cannot be read: $listing" 2
printf '%s\n' "$listing" | while IFS= read -r entry; do
    case $entry in
    [!d-]* | *..* | *' /'* | *' -> '*) die "the archive has a link, or an entry outside its folder: $entry" ;;
    esac
done || exit 2

case $action in
--check) echo "The SHA-256 checksum matches." && exit ;;
--info) untar -xO 'packages/vendors/@VENDOR@/version.info' && echo "sha256=$checksum"; exit ;;
--list) printf '%s\n' "$listing" && exit ;;
esac

umask 022
parent=${TMPDIR:-/tmp} advice="; set TMPDIR to a folder with @MEBIBYTES@ MiB free"
if [ "$extract" ]; then
    parent=$extract advice=
    for name in help.info install.sh packages; do
        [ ! -e "$extract/$name" ] || die "$extract/$name exists already; extract into another folder"
    done
    try "cannot create $extract" '' mkdir -p "$extract"
fi
try "cannot create a folder in $parent" "$advice" mktemp -d "$parent/opwright.XXXXXX"
work=$log
[ -d "$work" ] || die "cannot create a folder in $parent$advice"
trap 'rm -rf -- "$work"' EXIT
trap 'exit 15' HUP INT TERM

[ "$quiet" ] || printf 'Unpacking in %s\n' "$parent"
# Not by tar's -C, which takes a backslash in the name for an escape.
# shellcheck disable=SC2329 # try calls it.
unpack() { payload 2>/dev/null | (cd -- "$work" && tar -xmo -f -); }
try "cannot unpack in $parent" "$advice" unpack
[ -z "$extract" ] || try "cannot unpack in $parent" '' mv "$work"/* "$extract"
# Through sh, so that a temporary folder that is mounted noexec will do.
[ "$noexec" ] || sh "${extract:-$work}/install.sh" "$@"
exit
}
