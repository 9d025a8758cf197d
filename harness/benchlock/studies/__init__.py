"""The kinds of study, one package each. records/study_kinds.py says what a package holds."""
