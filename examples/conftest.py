"""Keep `pytest .` at the repository's root out of the sample library, which is a project of its own."""

collect_ignore = ["sample_library"]
