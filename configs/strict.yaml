# No KV leaves the device: a sequence that is preempted computes its KV again.

kv:
  overflow: error
  spill: false
