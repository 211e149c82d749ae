"""Chats to ids and targets."""
