name: Blackhole p100
kind: tt
matches: p100
gbs: 448
memory_gb: 28
grid: [11, 10] # usable cores; the matmul rates follow from these, the clock and the math fidelity
ghz: 1.35
source: Tenstorrent's product pages and tt-metal's tech reports
