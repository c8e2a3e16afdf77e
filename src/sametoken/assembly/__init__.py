"""Puts models and engines together from a user's options, and lets only valid requests in."""
