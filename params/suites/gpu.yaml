# Every study at true size on an NVIDIA GPU, once `workbench selftest` passes: workbench run params/suites/gpu.yaml
hosts: [local]
params: {device: cuda}
runs:
  - study: denoise
    params: {policy: bf16}
    matrix:
      version: [n15, n17]
  - study: denoise
    params: {version: n16, ladder: true}
    matrix:
      policy: [bf16, fp8]
  - study: pi05_views
    params: {frontends: [torch_bf16, torch_fp8, jax_bf16, jax_fp8], ablate: false}
  - study: pi05_views
    params: {frontends: [torch_bf16, torch_fp8], views: 3, ablate: false, kernels: compiled}
  - study: sonic_scaling
    params: {batch: [64, 256, 1024, 4096, 16384], engines: [ort_cuda, ort_cuda_bound, torch], repeats: 100}
  - study: ptv3_taps
    params: {crop: 0, det: true}
  - study: conv_slices
