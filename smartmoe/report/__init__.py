"""Reads traces, and says how much of the exchange was hidden and why the rest was not."""
