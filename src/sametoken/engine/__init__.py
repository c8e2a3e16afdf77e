"""The one request path: an `InputProcessor` makes requests, an `EngineCore` runs them, a client collects outputs."""
