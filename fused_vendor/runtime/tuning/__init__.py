"""Reads and writes the tuning file. The tuner that fills it is in tools/."""
