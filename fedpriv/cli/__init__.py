"""Argument parsing and printing. Commands import the toolkit when they run, so `--help` is instant."""
