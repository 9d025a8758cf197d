# shellcheck shell=bash disable=SC2034,SC2154
# The compiler and the math libraries are those of the ROCm installation that hipconfig belongs to.
export PATH="$PATH:/opt/rocm/bin"
HIPCXX="$(hipconfig --hipclangpath)/clang++"
HIP_PATH=$(hipconfig --rocmpath)
export HIPCXX HIP_PATH
rpath="$rpath;$HIP_PATH/lib"
options=(-DGGML_HIP=ON -DGPU_TARGETS="$architecture")
targets=(ggml-hip)
products=(libggml-hip.so)

inspect() {
  local found
  found=$(grep -aoE 'amdgcn-amd-amdhsa--gfx[0-9a-f]+' "$out/bin/libggml-hip.so" | sort -u)
  echo "code objects: $found"
  [ "$found" = "amdgcn-amd-amdhsa--$architecture" ]
}
