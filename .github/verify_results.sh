# shellcheck shell=bash
# Everything under results/ must be a trusted bundle: verify_results.sh BENCHLOCK_COMMAND...
set -euo pipefail
status=0
while IFS= read -r -d '' bundle; do
  printf '\n%q\n' "$bundle"
  "$@" verify "$bundle" --signers results/allowed_signers </dev/null || status=1
done < <(find results -path results/runs -prune -o ! -type d ! -path results/allowed_signers -print0)
exit "$status"
