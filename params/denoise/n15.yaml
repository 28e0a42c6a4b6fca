version: n15
policy: mixed_dit
