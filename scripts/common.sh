# shellcheck shell=bash
# What the scripts share: messages, and getting a missing tool.

say() { echo "${0##*/}: $*" >&2; }

die() {
    say "$@"
    exit 1
}

# Installs Debian packages when run as root, and otherwise names them.
apt_install() {
    if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
        die "missing packages. On Debian or Ubuntu: sudo apt-get install --no-install-recommends $*"
    fi
    say "installing $*"
    if [[ ! ${apt_updated:-} ]]; then
        # One dead third-party source must not stop us: the install says if it matters.
        apt-get update -qq >&2 || true
        apt_updated=yes
    fi
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# need_command COMMAND PACKAGE...
need_command() { PATH=$PATH:/usr/sbin command -v "$1" >/dev/null || apt_install "${@:2}"; }

# need_file FILE PACKAGE...
need_file() { [[ -e $1 ]] || apt_install "${@:2}"; }

need_compilers() {
    command -v cargo >/dev/null || die "install Rust (https://rustup.rs)"
    need_command cc gcc libc6-dev
}

# The etcd driver's build needs the well-known .proto files as well as the compiler.
need_protoc() {
    "${PROTOC:-protoc}" -o /dev/null google/protobuf/descriptor.proto 2>/dev/null ||
        apt_install protobuf-compiler libprotobuf-dev
}

need_micromamba() {
    command -v micromamba >/dev/null ||
        die "install micromamba (https://github.com/mamba-org/mamba): it fetches the servers that Debian lacks"
}
