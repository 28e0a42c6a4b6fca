# conv_slices run 20261231T044651Z-7ccfde on AMD EPYC (real)
dl5:
  config: auto
  us: 177418.1
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 177418.1
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z4:
  config: auto
  us: 434039.9
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 434039.9
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl7:
  config: auto
  us: 229357.0
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 229357.0
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl9:
  config: auto
  us: 227337.3
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 227337.3
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
mrg:
  config: cl
  us: 35607.3
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 63783.2
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl1:
  config: auto
  us: 48718.6
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 48718.6
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl3:
  config: auto
  us: 84297.4
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 84297.4
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z0:
  config: auto
  us: 46426.8
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 46426.8
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z1:
  config: auto
  us: 64185.5
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 64185.5
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z2:
  config: auto
  us: 165553.3
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 165553.3
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z3p:
  config: auto
  us: 42106.9
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 42106.9
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex2:
  config: auto
  us: 6158.5
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 6158.5
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex3:
  config: cl
  us: 1835.7
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 1835.7
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex4:
  config: cl
  us: 895.2
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 895.2
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex6:
  config: cl
  us: 1600.3
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 1600.3
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
pr2:
  config: cl
  us: 1260.0
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 1260.0
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
pr3:
  config: cl
  us: 483.1
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 625.9
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
