# shellcheck shell=bash
# Print the lock of what some Debian packages add to this base: solve_debs.sh PACKAGE...
set -euo pipefail

apt-get update -qq >&2
apt-get install --simulate --no-install-recommends "$@" |
  # Only the libraries: Mesa also depends on Python, for a script that is of no use here.
  sed -nE '/^Inst (lib|mesa)/ { /^Inst libpython/d; s/^Inst (\S+) (\[\S+\] )?\((\S+).*/\1 \3/p }' | sort |
  while read -r name version; do
    echo "$name $version $(apt-cache show "$name=$version" | awk '/^SHA256/ && !seen++ { print $2 }')"
  done
