#!/usr/bin/env bash
# Install bubblewrap, in which `unit_tests` runs programs, unless it is there already.
set -euo pipefail

command -v bwrap >/dev/null && exit 0
as_root=()
((EUID == 0)) || as_root=(sudo)
if command -v apt-get >/dev/null; then
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends bubblewrap
elif command -v dnf >/dev/null; then
    "${as_root[@]}" dnf install --quiet --assumeyes bubblewrap
else
    echo "error: found neither apt-get nor dnf; install bubblewrap, as by: conda install -c conda-forge bubblewrap" >&2
    exit 1
fi
