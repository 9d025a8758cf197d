# shellcheck shell=bash
# Install Debian packages in a stage that downloads, and trust the user's CA certificates there.
# No such stage is an ancestor of the final image.
set -euo pipefail

shopt -s nullglob
mkdir -p /usr/local/share/ca-certificates
cat /dev/null /ca/*.crt /ca/*.pem >/usr/local/share/ca-certificates/extra.crt
apt-get update -qq
apt-get install -qq --no-install-recommends ca-certificates "$@" >/dev/null
