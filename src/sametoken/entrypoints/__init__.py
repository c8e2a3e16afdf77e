"""The front ends: the Python API, the command line, the server and batch jobs."""
