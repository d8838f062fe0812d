# Nothing leaves the device: a model that does not fit is refused, and a sequence that is preempted
# computes its KV again.

model:
  cpu_experts: 0

kv:
  overflow: error
  spill: false
