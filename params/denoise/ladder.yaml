# Eager, graph and compiled, in one run on a GPU. For FP8, add -p policy fp8.
version: n16
policy: bf16
device: cuda
ladder: true
