"""One file per op: its checks, reference, implementations and sample inputs."""
