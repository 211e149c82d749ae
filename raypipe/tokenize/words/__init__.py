"""Encoding word by word in compiled loops, so that each distinct word is encoded once.

A *word* is text between two places where the tokenizer's result cannot depend on the other side. A *pretoken* is what
the tokenizer's own pre-tokenizer hands its model, and a word has any number of them.

The loops fill arrays that their callers make, since Numba takes longer to compile an allocation than a loop.
"""
