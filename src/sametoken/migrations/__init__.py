"""Reads what earlier releases stored, and gives it today's form with the settings that reproduce it."""
