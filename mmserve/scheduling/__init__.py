"""Decides what each step computes. Ints and lists only: nothing here imports torch."""
