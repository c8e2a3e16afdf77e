"""What every front end starts from: loaded models, with an input processor and a client."""
