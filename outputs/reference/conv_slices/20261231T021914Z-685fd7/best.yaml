# conv_slices run 20261231T021914Z-685fd7 on AMD EPYC (real)
dl5:
  config: auto
  us: 168139.4
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 168139.4
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z4:
  config: cl
  us: 360518.6
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 423827.6
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl7:
  config: h4cl
  us: 169064.5
  settings: {slicing: height, num_slices: 4, precision: float32, channels_last: true,
    autotune: false}
  identical:
    config: auto
    us: 194814.8
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl9:
  config: h4cl
  us: 243972.7
  settings: {slicing: height, num_slices: 4, precision: float32, channels_last: true,
    autotune: false}
  identical:
    config: auto
    us: 311359.2
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
mrg:
  config: auto
  us: 93137.1
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 93137.1
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl1:
  config: cl
  us: 47874.0
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 50281.0
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
dl3:
  config: auto
  us: 90618.3
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 90618.3
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z0:
  config: auto
  us: 49476.9
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 49476.9
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z1:
  config: cl
  us: 63532.7
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 67537.6
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z2:
  config: cl
  us: 159657.9
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 175832.8
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
z3p:
  config: cl
  us: 37956.7
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 42705.5
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex2:
  config: auto
  us: 10980.4
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 10980.4
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex3:
  config: cl
  us: 1649.1
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 1649.1
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex4:
  config: cl
  us: 1072.7
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 1072.7
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
ex6:
  config: auto
  us: 1882.2
  settings: {precision: float32, channels_last: false, autotune: false}
  identical:
    config: auto
    us: 1882.2
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
pr2:
  config: cl
  us: 1570.8
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: cl
    us: 1570.8
    settings: {precision: float32, channels_last: true, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
pr3:
  config: cl
  us: 830.8
  settings: {precision: float32, channels_last: true, autotune: false}
  identical:
    config: auto
    us: 1043.0
    settings: {precision: float32, channels_last: false, autotune: false}
  accepted: [auto, cl, h2, w2, h4cl]
  weights_dtype: bf16
  output_dtype: float32
