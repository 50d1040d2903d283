# The planner chooses these, except those that you type. See docs/planning.md.
search: [pp, dp, cp, tp, ep, sequence_parallel, shard, recompute, micro_batch_size, schedule,
  layout, virtual_stages]
