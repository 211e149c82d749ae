"""Messages to ids and targets. `ChatEncoder.encode`, in `encoder.py`, is the one function that does it.

A record's columns become messages (`records.py`, `messages.py`). The template renders those (`template.py`), the
replies are found in its text (`rendering.py`, `replies.py`), and that text becomes ids (`vocabulary.py`). Most chats
take a faster path to the same result: the template is run once for each shape of chat (`shapes.py`, `tracing.py`), and
the texts of all chats with that shape are filled in (`stencils.py`, `passages.py`).
"""
