# shellcheck shell=bash
# Unpack the Debian packages of a lock, checked by hash: unpack_debs.sh LOCK OUT
set -euo pipefail
lock=$1 out=$2

# Mesa in Debian's backports is a year newer, and faster on recent Radeons and Arcs.
suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
  awk -v suite="$suite" '$1 == suite && !seen++ { print "deb", $2, suite "-backports main" }' \
    >/etc/apt/sources.list.d/backports.list
apt-get update -qq >&2

cd "$(mktemp -d)"
chmod 777 .
mapfile -t wanted < <(awk '!/^#/ { print $1 "=" $2 }' "$lock")
if ! apt-get download -qq "${wanted[@]}"; then
  # Debian drops a version once it is superseded. Its snapshot archive keeps them all.
  snapshot=$(awk '$2 == "snapshot" { print $3 }' "$lock")
  apt-get update -qq --snapshot "$snapshot"
  apt-get download -qq --snapshot "$snapshot" "${wanted[@]}"
fi

while read -r name _ sha256; do
  echo "$sha256  $(echo "${name}"_*.deb)" | sha256sum --check --strict --quiet
  dpkg-deb --extract "${name}"_*.deb "$out"
done < <(grep -v '^#' "$lock")
