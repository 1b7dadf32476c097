"""Reads training sets and validation files."""
