# conv_slices run 20261231T015056Z-87a5db on AMD EPYC (real)
dl5:
  config: auto
  us: 166245.9
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 166245.9
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z4:
  config: cl
  us: 371289.5
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 432212.9
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl7:
  config: cl
  us: 171704.6
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 205516.4
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl9:
  config: auto
  us: 329508.7
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 329508.7
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
mrg:
  config: auto
  us: 71817.8
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 71817.8
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl1:
  config: auto
  us: 51477.0
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 51477.0
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl3:
  config: auto
  us: 85142.0
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 85142.0
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z0:
  config: auto
  us: 100474.3
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 100474.3
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z1:
  config: cl
  us: 67612.3
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 71418.8
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z2:
  config: auto
  us: 184911.5
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 184911.5
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z3p:
  config: cl
  us: 39653.4
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 43496.8
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex2:
  config: auto
  us: 21648.3
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 21648.3
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex3:
  config: cl
  us: 2021.3
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 2021.3
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex4:
  config: cl
  us: 955.7
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 955.7
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex6:
  config: cl
  us: 1633.1
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 1633.1
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
pr2:
  config: cl
  us: 1215.6
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 1215.6
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
pr3:
  config: cl
  us: 457.2
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 674.6
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
