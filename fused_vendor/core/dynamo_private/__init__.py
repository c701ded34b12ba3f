"""All that uses the private names of Dynamo, torch's tracer of Python. Importing any of it takes a second."""
