# conv_slices run 20261230T000812Z-be2c66 on AMD EPYC (real)
z0:
  config: cl
  us: 83.8
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 228.6
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl]
