"""Tiny decoders in the format of Ollin Boer Bohan's TAEHV."""
