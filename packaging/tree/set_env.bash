# shellcheck shell=bash
# Source this file to use the tree that it is in: its command, libraries, pkg-config files and CMake package.

# Makes $2 the first entry of the list in the variable $1, and its only copy there.
_opwright_prepend() {
    local rest=":${!1-}:"
    while [[ $rest == *":$2:"* ]]; do rest=${rest%%":$2:"*}:${rest#*":$2:"}; done
    rest=${rest#:}
    rest=${rest%:}
    export "$1=$2${rest:+:$rest}"
}

_opwright_activate() {
    local tree
    tree=$(readlink -f -- "${BASH_SOURCE[0]}") || return
    tree=${tree%/bin/*}
    if [[ $tree == *:* ]]; then
        printf 'error: %s holds a colon, which search paths cannot express\n' "$tree" >&2
        return 1
    fi
    export OPWRIGHT_HOME=$tree
    _opwright_prepend PATH "$tree/bin"
    _opwright_prepend PKG_CONFIG_PATH "$tree/share/pkgconfig"
    _opwright_prepend CMAKE_PREFIX_PATH "$tree"
    # Every CANN vendor's library is named libcust_opapi.so, and the first on the path hides the others.
    if [[ -z ${ASCEND_HOME_PATH-}${ASCEND_OPP_PATH-} || ${tree%/vendors/*} -ef ${ASCEND_OPP_PATH-} ]]; then
        _opwright_prepend LD_LIBRARY_PATH "$tree/op_api/lib"
    else
        echo "opwright: a CANN toolkit is active, so LD_LIBRARY_PATH is left alone; link with an rpath" >&2
    fi
}

_opwright_activate || return
unset -f _opwright_activate _opwright_prepend
