# gpt-oss-20b, as stored. --model names a local copy instead. The KV pool takes the GPU memory that
# is free; with `kv: {pool_mib: 2048}` the whole server fits in 17 GB, with a shorter context.

model:
  source: openai/gpt-oss-20b
  name: gpt-oss-20b

hooks:
  layers: [1, 5, 9, 13, 17, 21]
  nvirt: 4

retention:
  virt_kv_max_tokens_per_layer: 1024
  virt_kv_ttl_steps: 2048
