sources: data/text.jsonl
tokenizer:
  type: char
  path: char
packing:
  seq_len: 12
  strategy: concat
batch:
  global_size: 2
