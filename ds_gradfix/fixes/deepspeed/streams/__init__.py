"""Races between the streams of a GPU, in jobs with `overlap_comm`."""
