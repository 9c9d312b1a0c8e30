"""Patches that save the host work, and change no bit. Each leaves a function alone that anybody has changed."""
