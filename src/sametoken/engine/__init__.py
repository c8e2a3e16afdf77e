"""The one generation loop: schedule, draft, run, commit."""
