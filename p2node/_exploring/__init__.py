"""The search for a run that breaks a property: schedules, their runs, the search, and shrinking."""
