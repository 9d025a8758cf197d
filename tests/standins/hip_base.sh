# shellcheck shell=bash
# Make an image with Debian's HIP, to compile on where AMD's cannot be pulled: hip_base.sh TAG
# Its rocBLAS has no gfx1151 kernels, so what is built on it can be checked but not used.
set -euo pipefail
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"
debootstrap --variant=minbase forky "$root" "" /usr/share/debootstrap/scripts/sid >/dev/null
chroot "$root" apt-get install -qq --no-install-recommends \
  g++ hipcc libamdhip64-dev librocblas-dev libhipblas-dev >/dev/null
tar -cC "$root" --exclude='./var/cache/apt/*' . | docker import - "$1"
