# The plain model: no layer is hooked, no guest runs and nothing is recalled into virtual KV.
# A baseline for speed and for quality.

hooks:
  enabled: false
