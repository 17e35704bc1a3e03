# shellcheck shell=bash
# The release that every change must stay compatible with, and how to build from its source.
# Needs common.sh, and the repository's root as the working directory.

released_commit=ef0a81b

tools=${XDG_CACHE_HOME:-$HOME/.cache}/distlock-tools
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")

# cached PATH COMMAND...
# Unless PATH exists, runs the command with a scratch folder as its last argument, and moves what
# it leaves there as "result" to PATH. So an interrupted build leaves nothing that looks finished.
cached() (
    mkdir -p "$(dirname "$1")"
    exec 9>"$1.lock"
    flock 9
    [[ ! -e $1 ]] || exit 0
    say "building $1, once"
    scratch=$1.partial
    trap 'rm -rf "$scratch"' EXIT
    rm -rf "$scratch"
    mkdir "$scratch"
    "${@:2}" "$scratch" >&2
    mv "$scratch/result" "$1"
)

# enter_release FOLDER
# Unpacks the release there, and goes to it. It gets a target folder of its own: cargo names a
# workspace's builds alike in every checkout, and would take one commit's for the other's.
enter_release() {
    git cat-file -e "$released_commit^{commit}" 2>/dev/null ||
        die "the released commit $released_commit is not in this clone. Try git fetch --unshallow"
    git archive --prefix=source/ "$released_commit" | tar -x -C "$1"
    copy_dependency_builds "$1/target"
    cd "$1/source" || exit
    export CARGO_TARGET_DIR=$1/target CARGO_BUILD_BUILD_DIR=$1/target
    export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
}

# Copies the workspace's builds of other people's crates, and none of ours. Cargo rebuilds any whose
# version or features do not fit.
copy_dependency_builds() (
    [[ -d $target/debug/deps ]] || exit 0
    mkdir -p "$1/debug"
    cd "$target/debug" || exit
    # Cargo's own lock, so that no build is copied half written.
    exec 8>>.cargo-lock
    flock 8
    find .fingerprint/* build/* deps/lib* -prune ! -name '*distlock*' \
        -exec cp -a --parents -t "$1/debug" {} +
)
