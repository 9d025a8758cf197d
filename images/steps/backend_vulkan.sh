# shellcheck shell=bash disable=SC2034,SC2154
options=(-DGGML_VULKAN=ON -DCMAKE_PREFIX_PATH="$toolchain")
targets=(ggml-vulkan)
products=(libggml-vulkan.so)
