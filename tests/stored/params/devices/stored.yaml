name: Blackhole p150
kind: tt
matches: p150
gbs: 512
memory_gb: 32
grid: [11, 10] # usable cores; the matmul rates follow from these, the clock and the math fidelity
ghz: 1.35
source: Tenstorrent's product pages and tt-metal's tech reports
