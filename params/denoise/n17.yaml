version: n17
policy: mixed_dit
