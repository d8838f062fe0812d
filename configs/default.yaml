# Every setting, at its built-in value. A config of your own needs only the keys that it changes.
# Paths are relative to this file. docs/configuration.md says which keys reload without a restart.

model:
  # A GGUF file, a Hugging Face folder or a hub id.
  # null: HuggingFaceTB/SmolLM2-360M-Instruct, quantised to Q8_0.
  source: null
  # The name that clients see. null: the checkpoint's.
  name: null
  # More names for it. Once there are profiles, a name with a colon must be listed here.
  aliases: []
  # PEFT folders by name, as in {sql: ./sql-lora}. A request picks one as its `model`.
  loras: {}
  # cpu, cuda, cuda:N, or auto: the first GPU that can run the model, or else the CPU.
  device: auto
  # Consecutive layers for each of several GPUs, as in
  # [{device: "cuda:0", layers: 12}, {device: "cuda:1", layers: 12}]. null: all on `device`.
  device_map: null
  # A type to convert the matrices to at load, such as Q8_0 or Q4_0. null: as stored.
  quantize: null
  # fast, or f32 for exact arithmetic on the CPU.
  precision: fast
  # Whether a GPU gives a reply the same bits whatever else is in the batch or the cache. It is slower,
  # above all on long prompts. The CPU always does.
  deterministic: false
  # The most tokens that a sequence holds at once. null: the length that the model was trained for.
  context_length: null
  # Threads of the CPU backend. null: one for each core.
  threads: null
  # The size of each copy of weights to a GPU.
  copy_chunk_kib: 1024
  # The most GPU memory to use. null: what is free.
  vram_limit_mib: null
  # How many layers keep their experts in host memory. null: the fewest that let the rest fit the GPU.
  cpu_experts: null
  # The date that prompts state, as YYYY-MM-DD. null: today's. "": none.
  harmony_date: null

hooks:
  # false serves the plain model: no layer is hooked and no guest runs.
  enabled: true
  # The layers of the workspace and of clipped steering. Exact edits and readouts work at any layer.
  # null: the adapter's, or else the full-attention ones among 1, 5, 9, ...
  layers: null
  # Whether `layers` may name sliding-window layers.
  allow_sliding: false
  # What is written to a residual is clipped to this share of its norm.
  max_write_ratio: 0.5
  # A file from `ws-host train`. null: nothing is synthesised.
  adapter: null
  # Where slots and projections run: model (on a GPU, inside its graph) or cpu (between steps).
  device: model
  # The next five are defaults, which a request's `extra.hooks` overrides.
  # Whether probes update the slots. They run only for a guest, trace, adapter or memory that reads them.
  probes: true
  # Whether the adapter synthesises virtual KV. Recall does not depend on it.
  kv_append: true
  # Whether the adapter adds its delta to the residual.
  residual_delta: true
  # Whether a gate guest sets the two strengths at each step.
  gate: true
  # Entries synthesised in a step; never more than the adapter was trained for.
  nvirt: 4
  # The largest nvirt that a request may ask for; at most 32.
  max_nvirt: 16
  # From 0 to 1: the strengths of the first step, and of every step if there is no gate.
  kv_strength: 1.0
  residual_strength: 1.0
  # The workspace's sizes: a probe's width, the slots and their width, and rounds of slot attention
  # in a step. An adapter brings its own.
  probe_dim: 128
  slots: 6
  slot_dim: 256
  iterations: 1

recall:
  # The layers that see recalled text; `ws-host calibrate` picks some. null: all with full attention.
  layers: null

retention:
  # The most virtual entries, recalled and synthesised, that a sequence keeps in a layer.
  virt_kv_max_tokens_per_layer: 1024
  # The steps after which one expires.
  virt_kv_ttl_steps: 2048

kv:
  # Memory for KV pages. null: the backend decides.
  pool_mib: null
  # Whether requests of one tenant or key, with the same cache_salt, reuse each other's prompts.
  prefix_cache: true
  # error refuses a prompt that does not fit, and ends a reply where the context does. slide evicts
  # the oldest turns. A request's `extra.overflow` overrides this.
  overflow: error
  # The most tokens that a sliding sequence keeps. null: what the context and the pool hold.
  window: null
  # The first tokens, which are never evicted: at most a quarter of the window, in pages of 32.
  # A chat's system prompt and tools are kept whole, however long.
  keep_first: 256
  # Whether KV moves to host memory when the pool is full, in place of being computed again.
  spill: true
  # The most host memory for that.
  spill_mib: 4096

speculation:
  # Whether steps verify drafts: from `prediction`, from the request's own text and from guests.
  enabled: true

memory:
  # The database of episodes. null: memory.sqlite in the data folder.
  path: null
  # A PostgreSQL database with pgvector, in place of that file, for replicas to share. For example
  # "postgresql://ws:${DB_PASSWORD}@db.example/ws".
  url: null
  # The most connections to it.
  connections: 16
  # A hub id or a folder with a BERT sentence embedder. It is loaded when it is first needed.
  embedder: sentence-transformers/all-MiniLM-L6-v2
  # The same for a BERT cross-encoder, which reranks the best hits; or `none`.
  reranker: cross-encoder/ms-marco-MiniLM-L6-v2
  # The episodes that a namespace holds before it folds the least worthy into summaries.
  capacity: 100000
  # The least cosine similarity of a hit that has nothing else in its favour.
  threshold: 0.25
  # The most episodes recalled for a cue, unless a request says otherwise.
  top_k: 16
  # The most text recalled for a cue, in bytes.
  max_bytes: 1500
  # The namespaces whose indexes stay in RAM.
  open_indexes: 16

server:
  # Off loopback with no API key, one is generated and printed.
  host: 127.0.0.1
  # 0 takes any free port.
  port: 8000
  # The most sequences in a batch.
  max_concurrency: 64
  # The most tokens in a step; never under max_concurrency. null: 2048 on a GPU, 256 on the CPU.
  max_step_tokens: null
  # The most prompt tokens in a step that other sequences decode in. It bounds their pause.
  max_mixed_tokens: 512
  # Sequences that may wait for a place in the batch. Further requests get a 429.
  max_queue: 1024
  # From a request's arrival to its last token.
  request_timeout_s: 600
  # For a request's headers to arrive. An idle connection closes after as long.
  header_timeout_s: 75
  # For its body to arrive.
  body_timeout_s: 30
  # For a client to read what it has been sent.
  send_timeout_s: 60
  # For running requests to finish after SIGTERM.
  drain_timeout_s: 30
  # The largest JSON body.
  max_body_bytes: 8388608
  # The most choices in one request.
  max_n: 16
  # The most prompts in one request to /v1/completions.
  max_prompts: 256
  # Where a chat completion has its reasoning: both, reasoning or reasoning_content.
  reasoning_field: both
  # Whether /v1/responses stores a response whose request has no `store`.
  store_responses: false
  # How long a stored response is kept.
  response_ttl_s: 2592000
  # Whether /v1/activations answers.
  activations: true
  # The largest JSON schema.
  max_schema_bytes: 131072
  # Bearer tokens for the API; WS_HOST_API_KEY adds one. With none, the API is open. Keys of one
  # tenant share its memory, as in [{key: "${TEAM_KEY}", tenant: team}].
  api_keys: []
  # The key that uploads, deletes and records guests; WS_HOST_ADMIN_KEY replaces it. null: off.
  admin_key: null
  # Origins whose pages may call the API, such as https://app.example, or "*".
  cors_origins: []
  # Host names that a loopback listener accepts besides its own, such as a proxy's.
  allowed_hosts: []
  # json or text. null: text on a terminal, and json elsewhere.
  log_format: null

guests:
  # The guests folder. null: `guests` in the data folder.
  dir: null
  # Controllers that run last on every generation, whatever the client sends. For example:
  #   required: [{name: phrase-ban, options: {phrases: [Project Kestrel]}}]
  required: []
  # Budgets of one guest instance. start_* cover its start, and step_* each later call.
  limits:
    # Computation, in units of about one instruction.
    start_fuel: 5000000000
    step_fuel: 50000000
    # Calls to the host.
    start_host_calls: 1000000
    step_host_calls: 10000
    # Data passed to and from the host.
    start_host_mib: 256
    step_host_mib: 16
    # Processor time, as a backstop for work that fuel underrates.
    start_timeout_ms: 20000
    step_timeout_ms: 1000
    # The instance's memories and tables.
    memory_mib: 128
    # The guest's file.
    module_mib: 64
    # All of its assets together.
    assets_mib: 64
    # Handles that it holds at once, such as messages.
    resources: 65536
    # What it may write to the log.
    log_kib: 16
    # The recording of its run.
    recording_mib: 16
    # What a controller has read, kept while another one of its chain may rewind or fork.
    journal_mib: 128
  # The most tokens that a controller may keep from the client.
  max_withheld: 256
  # The most tokens that it may undo in one turn.
  max_rewound: 4096
  # The most forced tokens that it may queue.
  max_forced: 4096
  # The most branches that a search may run at once. Each takes a place in server.max_concurrency.
  max_branches: 16
  # The most tokens that it may generate over all branches. Then each ends as if cut short.
  max_branch_tokens: 131072
  # Options for the guests called `default`, as in `gate: {threshold: 2.5}`.
  default_options:
    controller: {}
    gate: {}
    memory_policy: {}

# Named `extra` objects, which a client picks with the model name MODEL:PROFILE. For example:
#   profiles:
#     plain: {hooks: false}
profiles: {}

# Rules for the tenants of server.api_keys. For example:
#   tenants:
#     support: {required: [tripwire], guests: [loop-breaker], extra: [controller, memory]}
#     research: {activations: true}
tenants: {}
