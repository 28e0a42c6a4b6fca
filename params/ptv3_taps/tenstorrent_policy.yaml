# What bfp8_b matrices with bf16 activations would cost, emulated without a card.
device: cpu
dtype: bfp8_b
