"""Messages to ids and targets. `ChatEncoder.encode`, in `encoder.py`, is the one function that does it.

A record's columns become messages (`records.py`, `messages.py`). The template renders those (`template.py`), the
replies are found in its text (`rendering.py`, `replies.py`), and that text becomes ids (`vocabulary.py`). Plain chats
take a faster path to the same result (`stencils.py`, `passages.py`).
"""
