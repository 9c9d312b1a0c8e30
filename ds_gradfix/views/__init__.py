"""Typed access to the frameworks' objects, in one form for every release. Importing a view imports no framework."""
