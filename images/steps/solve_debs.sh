# shellcheck shell=bash
# Print the lock of what some Debian packages add to this base: solve_debs.sh PACKAGE...
set -euo pipefail

# Mesa in Debian's backports is a year newer, and faster on recent Radeons and Arcs.
suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
  awk -v suite="$suite" '$1 == suite && !seen++ { print "deb", $2, suite "-backports main" }' \
    >/etc/apt/sources.list.d/backports.list
apt-get update -qq >&2
apt-get install --simulate --no-install-recommends --target-release "$suite-backports" "$@" |
  # Only the libraries: Mesa also depends on Python, for a script that is of no use here.
  sed -nE '/^Inst (lib|mesa)/ { /^Inst libpython/d; s/^Inst (\S+) (\[\S+\] )?\((\S+).*/\1 \3/p }' | sort |
  while read -r name version; do
    echo "$name $version $(apt-cache show "$name=$version" | awk '/^SHA256/ && !seen++ { print $2 }')"
  done
