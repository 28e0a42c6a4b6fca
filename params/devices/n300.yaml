# A session opens one chip. The board has two: 576 GB/s and 24 GB in all.
name: Wormhole n300, one chip
kind: tt
matches: n300
gbs: 288
memory_gb: 12
grid: [8, 8] # usable cores; the matmul rates follow from these, the clock and the math fidelity
ghz: 1.0
source:
  gbs: Tenstorrent's product page for the n300, halved
  memory_gb: Tenstorrent's product page for the n300, halved
  grid: ttnn's compute_with_storage_grid_size on its mock of the n300
  ghz: Tenstorrent's product page for the n300
