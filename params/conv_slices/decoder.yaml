# The decoder's convolutions that do not fit on chip.
only: [dl5, z4, dl7, dl9, mrg]
