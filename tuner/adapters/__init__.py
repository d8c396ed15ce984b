"""The kernel languages other than Triton. Each needs the extra of its name.

A language's files are not in a package of their own, whose `__init__` would make every worker import the language.
"""
