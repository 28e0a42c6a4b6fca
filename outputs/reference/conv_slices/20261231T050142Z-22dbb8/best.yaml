# conv_slices run 20261231T050142Z-22dbb8 on AMD EPYC (real)
dl5:
  config: auto
  us: 166978.9
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 166978.9
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z4:
  config: auto
  us: 466726.3
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 466726.3
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl7:
  config: auto
  us: 220581.2
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 220581.2
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl9:
  config: cl
  us: 238163.1
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 268999.2
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
mrg:
  config: auto
  us: 91718.0
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 91718.0
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl1:
  config: auto
  us: 51134.2
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 51134.2
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl3:
  config: auto
  us: 90945.8
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 90945.8
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z0:
  config: auto
  us: 79149.5
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 79149.5
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z1:
  config: auto
  us: 68068.6
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 68068.6
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z2:
  config: auto
  us: 183068.0
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 183068.0
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z3p:
  config: cl
  us: 43386.1
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 48705.9
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex2:
  config: auto
  us: 25698.5
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 25698.5
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex3:
  config: cl
  us: 2280.9
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 2280.9
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex4:
  config: cl
  us: 1384.9
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 1384.9
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex6:
  config: cl
  us: 1969.7
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 1969.7
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
pr2:
  config: cl
  us: 1562.7
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 1562.7
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
pr3:
  config: cl
  us: 665.1
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 866.3
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
