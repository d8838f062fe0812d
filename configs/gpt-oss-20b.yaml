# gpt-oss-20b, as stored, within 17 GB of GPU memory. --model names a local copy instead.

model:
  source: openai/gpt-oss-20b
  name: gpt-oss-20b

hooks:
  layers: [1, 5, 9, 13, 17, 21]
  nvirt: 4

retention:
  virt_kv_max_tokens_per_layer: 1024
  virt_kv_ttl_steps: 2048

kv:
  # All running sequences share the pool. Raise it, or remove it, on a larger card.
  pool_mib: 2048
