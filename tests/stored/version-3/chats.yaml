sources: data/chats.jsonl
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
packing:
  seq_len: 48
batch:
  global_size: 2
