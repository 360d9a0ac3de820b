"""Joins the stages: plans, compiles, caches, tunes and runs. Private."""
