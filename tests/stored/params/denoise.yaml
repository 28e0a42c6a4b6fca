version: n16
policy: mixed_dit
