"""What every other layer builds on: problems, tensor layouts, the op record, checks and reasons."""
