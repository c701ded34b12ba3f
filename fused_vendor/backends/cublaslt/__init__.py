"""Our binding to cuBLASLt."""
