# Nothing is evicted, and no KV leaves the device. A prompt that is too long for the context gets a
# 400 `context_length_exceeded`, and a request that outgrows the KV pool even alone gets `VRAM_OOM`.

kv:
  overflow: error
  spill: false
