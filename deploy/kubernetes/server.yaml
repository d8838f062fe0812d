# The replicas' settings. configs/default.yaml lists the other keys.
server:
  host: 0.0.0.0
  port: 8000
  # As long as a request may take, so that a drain cuts none short.
  request_timeout_s: 600
  drain_timeout_s: 600
guests:
  dir: /guests
# Namespaces and stored responses are refused until the replicas share a PostgreSQL database:
# memory:
#   url: ${WS_MEMORY_URL}
