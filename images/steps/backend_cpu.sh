# shellcheck shell=bash disable=SC2034
# The programs, with one kernel library for each generation of x86 processor.
options=(-DGGML_CPU_ALL_VARIANTS=ON)
targets=(llama-bench llama-batched-bench llama-server llama-perplexity)
products=("${targets[@]}" '*.so*')
