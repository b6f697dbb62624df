"""Stages that run the user's own functions."""
