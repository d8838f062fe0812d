# The plain model: no layer is hooked and no guest runs. A baseline for speed and for quality.

hooks:
  enabled: false
