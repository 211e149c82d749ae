"""Arrow IPC: its reader, and the code that finds and checks its messages."""
