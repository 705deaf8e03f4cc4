# shellcheck shell=bash
# The examples of the last release, which must still work. Source it from the root.

LAST_RELEASE=d832a1c

# unpack_released_examples DIR: into DIR/examples. It fails where git lacks that commit.
unpack_released_examples() {
    if ! git cat-file -e "$LAST_RELEASE^{commit}" 2>/dev/null; then
        echo "skipped: the examples of $LAST_RELEASE, which this checkout's history lacks"
        return 1
    fi
    mkdir -p "$1"
    git archive "$LAST_RELEASE" examples | tar -xmC "$1" || exit
}
