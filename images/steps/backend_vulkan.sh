# shellcheck shell=bash disable=SC2034,SC2154
# The build runs a shader generator that it has just compiled, which needs the toolchain's libstdc++.
cmake() { LD_LIBRARY_PATH="$toolchain/lib" command cmake "$@"; }
options=(-DGGML_VULKAN=ON -DCMAKE_PREFIX_PATH="$toolchain")
targets=(ggml-vulkan)
products=(libggml-vulkan.so)
