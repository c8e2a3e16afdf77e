"""The APIs without their HTTP, one package for each. The server and jobs reach them through `endpoints`."""
