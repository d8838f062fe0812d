# Serves other machines. Set WS_HOST_API_KEY, or a key is generated and printed at each start.
# ws-host speaks plain HTTP: put a TLS proxy in front of it on a network that you do not trust.

server:
  host: 0.0.0.0
  port: 8000
  max_concurrency: 64
  max_queue: 256
  request_timeout_s: 600
  drain_timeout_s: 60
  log_format: json
