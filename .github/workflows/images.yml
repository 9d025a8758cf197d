# Set the repository's variable IMAGE_REPOSITORY (REGISTRY/NAME) and its secrets REGISTRY_USER and
# REGISTRY_PASSWORD. IMAGE_RUNNER names a runner with more disk and cores than a hosted one.
name: Push images

on: workflow_dispatch

permissions:
  contents: read

jobs:
  push:
    runs-on: ${{ vars.IMAGE_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        image: [cpu, cuda-sm61, cuda-sm70, cuda-sm86, cuda-sm90, rocm-gfx1151, vulkan]
    env:
      IMAGE: ${{ matrix.image }}
      REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
    steps:
      # By tag. Its commit has not been checked against its repository.
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Log in
        env:
          NAME: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: docker login "${REPOSITORY%%/*}" --username "$NAME" --password-stdin <<<"$PASSWORD"
      - name: Build and push
        run: |
          line=$(./nox -s push -- "$IMAGE" "$REPOSITORY")
          printf 'Put this under [published] in images/pins.toml:\n\n    %s\n' "$line" >>"$GITHUB_STEP_SUMMARY"
