"""For measuring the ops: timing, accuracy, the tuner and the coverage table. No op needs these."""
