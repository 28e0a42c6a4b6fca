# Copy this to hosts.yaml, which git ignores. Every field is optional; docs/running.md explains them.
blackhole:
  ssh: bench@blackhole.example.com
  python: ~/device-workbench/.venv/bin/python
  folder: ~/my-port
  env:
    DEVICE_LOCK_TIMEOUT: 14400
    WORKBENCH_LOCK: external # the wrapper below holds the lab's lock
  prefix: ~/bin/with-device.sh

thor: # reached by this name, through your ssh config
  python: ~/venv/bin/python

slurm:
  slurm: {partition: gpu, constraint: h100, gres: "gpu:1", time_min: 30, qos: normal, options: {reservation: bench}}
