"""Text to ids: the kinds of tokenizer, their files, and the backends that run them. Chats belong in `chat/`."""
