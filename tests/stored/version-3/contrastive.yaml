sources:
- path: data/labelled.jsonl
  name: a
  texts:
  - query
  - text
  ignore:
  - label
  weight: 1
- path: data/pairs.jsonl
  texts:
  - prompt
  - chosen
  - rejected
  weight: 2
tokenizer:
  type: byte
order:
  window_bytes: 256
  epoch_steps: 10
objective: contrastive
packing:
  seq_len: 12
batch:
  global_size: 2
