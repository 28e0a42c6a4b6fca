# A new port's first run: a small crop, every graph variant, and the replay against eager.
crop: 8
det: true
qhead: true
eager_check: true
