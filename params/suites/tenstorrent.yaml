# The studies that run on a Tenstorrent card, at true size, once `workbench selftest` passes.
hosts: [local]
params: {device: tt}
runs:
  - study: denoise
    matrix:
      version: [n15, n16, n17]
  - study: ptv3_taps
    params: {det: true}
  - study: conv_slices
