sources: llmq
order:
  sampler: sequential
packing:
  seq_len: 12
batch:
  global_size: 2
