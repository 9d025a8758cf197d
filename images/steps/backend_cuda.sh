# shellcheck shell=bash disable=SC2034,SC2154
# Machine code for one architecture. PTX would be compiled again in every new container, and
# compressed kernels would need a newer driver than CUDA 12 itself does.
options=(
  -DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="$architecture-real"
  -DGGML_CUDA_COMPRESSION_MODE=none -DGGML_CUDA_NCCL=OFF
  -DCUDAToolkit_ROOT="$toolchain/targets/x86_64-linux" -DCMAKE_CUDA_COMPILER="$toolchain/bin/nvcc"
  -D{CMAKE,CUDAToolkit}_CUDA_HOST_COMPILER="$(command -v "$CXX")"
  -DCMAKE_CUDA_FLAGS=-Wno-deprecated-gpu-targets
)
targets=(ggml-cuda)
products=(libggml-cuda.so)

inspect() {
  local found
  found=$(cuobjdump --list-elf --list-ptx "$out/bin/libggml-cuda.so" |
    grep -oE 'sm_[0-9]+[a-z]?\.(cubin|ptx)' | sort -u)
  echo "cuobjdump lists: $found"
  # ggml builds Blackwell's 120 as 120a.
  [[ "$found" =~ ^sm_${architecture}a?\.cubin$ ]]
}
