# What `ws-host eval`, `fluency-guard` and `calibrate` measure. This file is built in; one given
# with --tasks FILE needs only the keys that differ. docs/evaluation.md has the methods.

# Every item is made from it. Tuning items are drawn apart from held-out ones, whatever the seed.
seed: 1
# The most tokens in a reply or a call.
max_tokens: 48
# Added to that for a model that reasons first.
reasoning_tokens: 512

eval:
  # Items in each task.
  n: 100
  tasks: [past-window, across-requests, changing-facts, agent-loop]
  conditions: [no-memory, full-context, text-retrieval, latent-recall, wrong-episode, hooked-layers]
  # Facts of the same form that an item holds beside the one that it needs.
  distractors: 10
  # kv.window in the tasks that slide, from 256 to 512. The instructions and the tools are never evicted.
  window_tokens: 384
  # The calls that the agent may make. It needs three.
  call_budget: 5
  # In points of success. The report says which are met.
  targets:
    recall_gain: 50
    text_gap: 5
    agent_gain: 25

fluency:
  # Tokens of prose to score, rounded up to whole passages.
  prose_tokens: 10240
  # The virtual cache is filled once for each passage, and once for each quiz.
  passage_tokens: 512
  qa_items: 1000
  items_per_quiz: 40
  # In percent.
  max_perplexity_rise: 3
  # In points.
  max_qa_drop: 1

calibrate:
  tuning_items: 16
  held_out_items: 100
  # How much mean log-likelihood of the answer, in nats, the chosen layers may lose against all.
  tolerance: 0.2
