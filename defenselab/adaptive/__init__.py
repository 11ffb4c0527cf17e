"""Trains the adaptive filter in front of a finished classifier, and measures it on images it never saw."""
