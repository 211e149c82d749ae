"""Tokenize: text to ids, Arrow in and flat arrays out."""
