"""OpenAI's text endpoints without the HTTP: from a body to the engine's requests, and back. Jobs use it too."""
