# A quick check of a host: workbench run params/suites/smoke.yaml --on HOST
hosts: [local]
params: {size: tiny}
runs:
  - study: denoise
    matrix:
      version: [n15, n16, n17]
  - study: conv_slices
    params: {only: [dl5, z0], cfg: [auto, h2]}
