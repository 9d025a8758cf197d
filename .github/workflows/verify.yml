name: Verify bundles

on:
  pull_request:
    paths: [results/**]

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      # By tag. Its commit has not been checked against its repository.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          persist-credentials: false
      - name: Point out new signers
        run: |
          if ! git diff --exit-code HEAD^ HEAD -- results/allowed_signers; then
            echo "::warning file=results/allowed_signers::Check that each new key is its owner's."
          fi
      - name: Verify every bundle
        run: bash .github/verify_results.sh ./nox -s benchlock --
