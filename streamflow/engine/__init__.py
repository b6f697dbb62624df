"""Runs a line of stages. It knows items only by their size, and nothing of files, codecs or devices."""
